"""The pod that Kubernetes is asked for, and what its status means."""

from __future__ import annotations

import math
import re
from typing import Any

from trainquake.backends import boot, pod_resources
from trainquake.backends.remote import HOST_LABEL, RUN_LABEL, deadline_of, full_name, has_network_faults
from trainquake.host.protocol import is_service
from trainquake.scenario.plan import Plan

Document = dict[str, Any]

#: What a registry says of an image that it will never give.
_NO_SUCH_IMAGE = re.compile(r"not found|manifest unknown|denied|unauthorized|forbidden", re.IGNORECASE)
#: What a node says when it is only overloaded.
_BUSY_NODE = re.compile(r"deadline exceeded|timed out|is reserved")


def manifest(plan: Plan, run: str, host: str, for_a_service: bool) -> Document:
    config, name = plan.profile.kubernetes, full_name(run, host)
    volumes = [
        {"name": "trainquake-shm", "emptyDir": {"medium": "Memory", "sizeLimit": str(config.shm_size)}}
    ]
    mounts: list[Document] = [{"name": "trainquake-shm", "mountPath": "/dev/shm"}]
    for number, mount in enumerate(config.mounts):
        volumes.append({"name": f"trainquake-{number}", "hostPath": {"path": mount.source}})
        mounts.append({"name": f"trainquake-{number}", "mountPath": mount.at, "readOnly": mount.read_only})
    added = ["NET_ADMIN"] if config.network_faults and has_network_faults(plan) else []
    added += [] if for_a_service else [name for name in config.capabilities if name not in added]
    security: Document = {"capabilities": {"add": added}} if added else {}
    if config.user:
        security |= dict(zip(("runAsUser", "runAsGroup"), map(int, config.user.split(":")), strict=False))
    container = {
        "name": "host",
        "image": config.image,
        "imagePullPolicy": config.pull_policy,
        # The agent is the first process, so the end of its lease ends the pod. $$ is how Kubernetes spells $.
        "command": [word.replace("$", "$$") for word in (*python_of(plan), *boot.waiting_at(name))],
        "resources": pod_resources.resources_of(plan, for_a_service),
        "volumeMounts": [*mounts, *config.volume_mounts],
        "securityContext": security,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec = {
        "containers": [_without_blanks(container)],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": math.ceil(deadline_of(plan)),
        "terminationGracePeriodSeconds": 10,
        "automountServiceAccountToken": bool(config.service_account),
        "serviceAccountName": config.service_account,
        "priorityClassName": config.priority_class,
        "imagePullSecrets": [{"name": secret} for secret in config.pull_secrets],
        "nodeSelector": config.node_selector,
        "tolerations": config.tolerations,
        "volumes": [*volumes, *config.volumes],
    }
    labels = {**config.labels, RUN_LABEL: run, HOST_LABEL: host}
    metadata = {"name": name, "labels": labels, "annotations": config.annotations}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": _without_blanks(spec)}


def all_in_one(plan: Plan, run: str) -> Document:
    """A pod that asks for as much as all of the run's pods together. It is only for a dry run."""
    pod = manifest(plan, run, "all", for_a_service=False)
    (container,) = pod["spec"]["containers"]
    pod["spec"]["containers"] = [
        container
        | {"name": f"host-{number}", "resources": pod_resources.resources_of(plan, is_service(each))}
        for number, each in enumerate(plan.components)
    ]
    return pod


def python_of(plan: Plan) -> list[str]:
    return plan.profile.kubernetes.python or ["python3"]


def _without_blanks(document: Document) -> Document:
    return {key: value for key, value in document.items() if value not in (None, [], {})}


def _container_state(pod: Document, state: str) -> Document:
    statuses = pod["status"].get("containerStatuses", [])
    return next((each["state"].get(state, {}) for each in statuses if each["name"] == "host"), {})


def _told(notice: Document) -> str:
    return ": ".join(" ".join(notice[key].split()) for key in ("reason", "message") if notice.get(key))


def is_running(pod: Document) -> bool:
    return bool(_container_state(pod, "running") and pod["status"].get("podIP"))


def why_pending(pod: Document) -> str:
    unmet = (
        each
        for each in pod["status"].get("conditions", [])
        if each["type"] == "PodScheduled" and each["status"] != "True"
    )
    return _told(next(unmet, {}) or _container_state(pod, "waiting")) or "it is starting"


def what_went_wrong(pod: Document) -> str:
    """Why it will never run, or runs no more. Nothing if all is well so far."""
    for condition in pod["status"].get("conditions", []):
        if condition["type"] == "DisruptionTarget" and condition["status"] == "True":
            return f"was taken away, and not by trainquake ({_told(condition)})"
    if pod["metadata"].get("deletionTimestamp"):
        return "was deleted, and not by trainquake"
    if pod["status"].get("reason"):
        return f"failed ({_told(pod['status'])})"
    if ended := _container_state(pod, "terminated"):
        return f"ended with status {ended['exitCode']} ({_told(ended)})"
    waiting = _container_state(pod, "waiting")
    return f"cannot start ({_told(waiting)})" if _never_starts(waiting) else ""


def _never_starts(waiting: Document) -> bool:
    """Kubernetes tries again for ever, whether or not that can help."""
    reason, message = waiting.get("reason", ""), waiting.get("message", "")
    if reason in ("ErrImagePull", "ImagePullBackOff"):
        return bool(_NO_SUCH_IMAGE.search(message))
    if reason.startswith(("CreateContainer", "RunContainerError")):
        return not _BUSY_NODE.search(message)
    return reason in ("ErrImageNeverPull", "InvalidImageName")
