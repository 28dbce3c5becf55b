"""What a pod asks for, and what it means when a namespace's quotas or ranges refuse that."""

from __future__ import annotations

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from kubernetes.utils import parse_quantity

from trainquake.errors import BadInput
from trainquake.scenario.backend_configs import KubernetesConfig
from trainquake.scenario.plan import Plan

_GPU_RESOURCES = {"rocm": "amd.com/gpu", "cuda": "nvidia.com/gpu"}
#: A pod that asks for no CPU gets only what others leave.
_SOME_CPU = "250m"
#: The most that a service gets unless the profile says otherwise. It imports torch, and may run Monarch.
_FOR_A_SERVICE = {"cpu": "2", "memory": "8Gi", "ephemeral-storage": "1Gi"}
_EXCEEDED = re.compile(r"exceeded quota: (\S+), requested: (\S+), used: \S+, limited: (\S+)")
#: What a quota or a LimitRange says of a pod that asks for the wrong things.
_WRONG_SIZE = re.compile(r"must specify|usage per|limit to request ratio|resources\.(requests|limits)")


def validate(config: KubernetesConfig) -> None:
    for key in ("resources", "limits", "lighthouse_resources", "lighthouse_limits"):
        for name, amount in getattr(config, key).items():
            try:
                is_an_amount = parse_quantity(amount).is_finite()
            except ValueError:
                is_an_amount = False
            if not is_an_amount:
                raise BadInput(
                    f'{amount!r} is not a quantity; write for instance "500m" or "16Gi"',
                    f"kubernetes.{key}.{name}",
                )


def resources_of(plan: Plan, for_a_service: bool) -> dict[str, dict[str, str]]:
    config = plan.profile.kubernetes
    if for_a_service:
        # A quota that wants a request or a limit of the replicas wants one of every pod.
        cpu = min(config.resources.get("cpu", _SOME_CPU), _SOME_CPU, key=parse_quantity)
        requests = _a_little_of(config.resources) | {"cpu": cpu} | config.lighthouse_resources
        limits = (
            _a_little_of(config.limits) | _but_cpu(config.lighthouse_resources) | config.lighthouse_limits
        )
    else:
        requests, limits = {"cpu": _SOME_CPU} | config.resources, config.limits
        if plan.gpus_per_host:
            requests[config.gpu_resource or _GPU_RESOURCES[plan.profile.device]] = str(plan.gpus_per_host)
    return {"requests": requests, "limits": _but_cpu(requests) | limits}


def _but_cpu(requests: dict[str, str]) -> dict[str, str]:
    """A limit on the CPU throttles heartbeats, so a pod has one only if the profile gives it."""
    return {name: amount for name, amount in requests.items() if name != "cpu"}


def _a_little_of(amounts: dict[str, str]) -> dict[str, str]:
    return {
        name: min(amounts[name], most, key=parse_quantity)
        for name, most in _FOR_A_SERVICE.items()
        if name in amounts
    }


def advice(refusal: str, for_a_service: bool) -> str:
    """What to add to the server's words."""
    if not _WRONG_SIZE.search(refusal):
        return ""
    keys = "kubernetes.lighthouse_" if for_a_service else "kubernetes."
    return f"; set that in {keys}resources or {keys}limits"


def why_it_never_fits(refusal: str, own_pods: Iterable[dict[str, Any]]) -> str:
    """Nothing if others may yet make room. The run's own pods will not, since they wait for this one."""
    if not (found := _EXCEEDED.search(refusal)):
        return ""
    wanted, most = (dict(pair.split("=") for pair in listed.split(",")) for listed in found.group(2, 3))
    for name in wanted:
        if parse_quantity(wanted[name]) + sum(_use_of(pod, name) for pod in own_pods) > parse_quantity(
            most[name]
        ):
            return (
                f"the run needs more {name} than the {most[name]} that the quota {found[1]!r} allows in all"
            )
    return ""


def _use_of(pod: dict[str, Any], counted: str) -> Decimal:
    if counted in ("pods", "count/pods"):
        return Decimal(1)
    kind = "limits" if counted.startswith("limits.") else "requests"
    amounts = (container["resources"].get(kind, {}) for container in pod["spec"]["containers"])
    return sum((parse_quantity(each.get(counted.removeprefix(f"{kind}."), 0)) for each in amounts), Decimal())
