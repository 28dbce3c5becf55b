"""A pod for each host."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import select
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainquake.backends import Host, Waiting, pods
from trainquake.backends.ledger import Ledger
from trainquake.backends.remote import RUN_LABEL, Names, validate_remote
from trainquake.backends.streams import keep_lines, last_lines
from trainquake.errors import BackendError, BadInput
from trainquake.host.protocol import Component, is_service
from trainquake.scenario.backend_configs import KubernetesConfig
from trainquake.scenario.models import Profile
from trainquake.scenario.plan import Plan

try:
    import urllib3
    import websocket
    from kubernetes import client, stream
    from kubernetes import config as kubeconfig
except ImportError:
    raise BadInput("the kubernetes backend needs Kubernetes' client: pip install kubernetes") from None

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
#: The verb, and the part of a pod, of each right in containers/kubernetes-role.yaml.
_RIGHTS = (("create", ""), ("get", ""), ("list", ""), ("delete", ""), ("get", "exec"))
_TO_LOSE_HOSTS = ("create", "eviction")
_OUTPUT = 1


class KubernetesBackend:
    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self._plan = plan
        self._ledger = ledger
        self._names = Names()
        self._server = _ApiServer(plan.profile.kubernetes)
        ledger.open()
        # The user may have switched contexts by the time of a cleanup.
        ledger.enter(self._server.context, self._server.namespace)

    @staticmethod
    def validate(plan: Plan) -> None:
        validate_remote(plan, isolated=True, services_keep_their_addresses=False)

    @staticmethod
    def preflight(plan: Plan) -> None:
        try:
            with contextlib.closing(_ApiServer(plan.profile.kubernetes)) as server:
                for verb, part in (*_RIGHTS, _TO_LOSE_HOSTS) if plan.loses_hosts else _RIGHTS:
                    if not server.allows(verb, part):
                        right = f"{verb} {'/'.join(filter(None, ('pods', part)))}"
                        raise BadInput(
                            (
                                f"you may not {right} in the namespace {server.namespace!r};"
                                " see containers/kubernetes-role.yaml"
                            ),
                            "kubernetes.namespace",
                        )
                server.create(
                    pods.manifest(plan, f"trainquake-{os.urandom(5).hex()}", "trial", False), dry_run="All"
                )
        except BackendError as error:
            raise BadInput(str(error)) from None

    @staticmethod
    def sweep(profile: Profile, run: str, entries: list[list[str]]) -> int:
        for context, namespace in entries:
            config = profile.kubernetes.model_copy(
                update={"context": context or None, "namespace": namespace}
            )
            with contextlib.closing(_ApiServer(config)) as server:
                found = server.call(server.api.list_namespaced_pod, label_selector=f"{RUN_LABEL}={run}")[
                    "items"
                ]
                names = [pod["metadata"]["name"] for pod in found]
                for name in names:
                    server.call(server.api.delete_namespaced_pod, name=name)
                server.await_gone(names)
            return len(names)
        return 0

    def acquire(self, component: Component, waiting: Waiting) -> list[Host]:
        name = self._names.next(component)
        pod = self._server.create(pods.manifest(self._plan, self._ledger.run, name, is_service(component)))
        pod_name = pod["metadata"]["name"]
        while not pods.is_running(pod):
            waiting.pause(f"pod {pod_name}: {pods.why_pending(pod)}")
            pod = self._server.read(pod_name)
            if end_reason := _end_reason_of(pod_name, pod):
                raise BackendError(end_reason)
        dial, interface = (
            functools.partial(self._dial, pod_name),
            self._plan.profile.kubernetes.interface or "",
        )
        host = Host(
            f"{name}@{pod['spec']['nodeName']}",
            dial,
            True,
            pod_name,
            "" if interface else pod["status"]["podIP"],
            interface,
        )
        host.end_reason = functools.partial(self._end_reason, pod_name)
        return [host]

    def lose(self, hosts: list[Host]) -> str:
        name = hosts[0].socket
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self._server.call(self._server.api.create_namespaced_pod_eviction, name=name, body=eviction)
        return f"the pod {name} was evicted"

    def release(self, hosts: list[Host]) -> None:
        self._server.await_gone([hosts[0].socket])

    def close(self) -> None:
        self._server.close()

    def _dial(self, pod: str, arguments: list[str]) -> _PodStream:
        # stream() patches the client that it is given, so each needs its own.
        with client.ApiClient(self._server.configuration) as own:
            try:
                opened = stream.stream(
                    client.CoreV1Api(own).connect_get_namespaced_pod_exec,
                    pod,
                    self._server.namespace,
                    container="host",
                    command=[*pods.python_of(self._plan), *arguments],
                    **dict.fromkeys(("stdin", "stdout", "stderr"), True),
                    _preload_content=False,
                )
            except Exception as error:
                raise BackendError(
                    f"no channel to the pod {pod}: {str(getattr(error, 'reason', error))[:200]}"
                ) from None
        return _PodStream(opened.sock)

    def _end_reason(self, pod: str) -> str:
        with contextlib.suppress(BackendError):
            return _end_reason_of(pod, self._server.read(pod))
        return ""


def _end_reason_of(name: str, pod: pods.Document) -> str:
    wrong = pods.what_went_wrong(pod) if pod else "was deleted, and not by trainquake"
    return wrong and f"the pod {name} {wrong}"


class _ApiServer:
    def __init__(self, config: KubernetesConfig) -> None:
        self.configuration = client.Configuration()
        path = config.kubeconfig and os.path.expanduser(config.kubeconfig)
        in_a_pod = _OWN_NAMESPACE.exists() and not (path or config.context or os.environ.get("KUBECONFIG"))
        try:
            if in_a_pod:
                kubeconfig.load_incluster_config(self.configuration)
                self.context, usual = "", _OWN_NAMESPACE.read_text().strip()
            else:
                kubeconfig.load_kube_config(path, config.context, self.configuration)
                contexts, current = kubeconfig.list_kube_config_contexts(path)
                chosen = next((each for each in contexts if each["name"] == config.context), current)
                self.context, usual = chosen["name"], chosen["context"].get("namespace", "default")
        except Exception as error:
            said = " ".join(str(error).split())[:200]
            raise BackendError(
                f"no Kubernetes cluster is configured ({said}); set KUBECONFIG or kubernetes.kubeconfig"
            ) from None
        self.configuration.retries = 2
        self.configuration.connection_pool_maxsize = 64
        self.namespace: str = config.namespace or usual
        self._client = client.ApiClient(self.configuration)
        self.api = client.CoreV1Api(self._client)

    def call(self, method: Callable[..., Any], **arguments: Any) -> pods.Document:
        """The answer as plain data. It is empty if the pod that `name` names is not there."""
        return self._request(method, namespace=self.namespace, **arguments)

    def create(self, pod: pods.Document, **options: str) -> pods.Document:
        return self.call(self.api.create_namespaced_pod, body=pod, field_validation="Strict", **options)

    def read(self, name: str) -> pods.Document:
        return self.call(self.api.read_namespaced_pod, name=name)

    def allows(self, verb: str, part: str) -> bool:
        wish = {"namespace": self.namespace, "verb": verb, "resource": "pods", "subresource": part}
        review = client.AuthorizationV1Api(self._client).create_self_subject_access_review
        return bool(self._request(review, body={"spec": {"resourceAttributes": wish}})["status"]["allowed"])

    def await_gone(self, names: list[str]) -> None:
        deadline = time.monotonic() + 120
        for name in names:
            while self.read(name):
                if time.monotonic() > deadline:
                    raise BackendError(f"the pod {name} is still there after two minutes")
                time.sleep(0.2)

    def close(self) -> None:
        self._client.close()

    def _request(self, method: Callable[..., Any], **arguments: Any) -> pods.Document:
        try:
            response = method(**arguments, _preload_content=False, _request_timeout=60)
            status, body = response.status, response.data
        except client.ApiException as error:
            status, body = error.status, error.body or error.reason
        except urllib3.exceptions.HTTPError:
            raise BackendError(f"no Kubernetes server answers at {self.configuration.host}") from None
        except ValueError as error:
            raise BackendError(
                f"Kubernetes would not take the pod: {' '.join(str(error).split())[:400]}"
            ) from None
        if status == 404 and "name" in arguments:
            return {}
        answer = {"message": str(body)[:200]}
        with contextlib.suppress(ValueError):
            answer = json.loads(body)
        if not 200 <= status < 300:
            raise BackendError(f"Kubernetes refused: {' '.join(answer.get('message', str(status)).split())}")
        return answer


class _PodStream:
    """Each frame of the WebSocket begins with the number of its stream."""

    def __init__(self, connection: Any) -> None:
        self.errors = last_lines()
        self._connection = connection
        self._socket = connection.sock
        # TLS cannot be read and written by two threads at once.
        self._lock = threading.Lock()

    def read(self) -> bytes:
        with contextlib.suppress(OSError, ValueError, websocket.WebSocketException):
            while True:
                if not getattr(self._socket, "pending", int)():
                    poll = select.poll()
                    poll.register(self._socket, select.POLLIN)
                    poll.poll()
                with self._lock:
                    kind, frame = self._connection.recv_data(control_frame=True)
                if kind == websocket.ABNF.OPCODE_CLOSE:
                    break
                if kind in (websocket.ABNF.OPCODE_BINARY, websocket.ABNF.OPCODE_TEXT) and frame[1:]:
                    if frame[0] == _OUTPUT:
                        return bytes(frame[1:])
                    if frame[0] == _OUTPUT + 1:
                        keep_lines(self.errors, frame[1:])
        self._socket.close()
        return b""

    def write(self, data: bytes) -> None:
        try:
            for start in range(0, len(data), 1 << 15):
                with self._lock:
                    self._connection.send_binary(b"\0" + data[start : start + (1 << 15)])
        except websocket.WebSocketException as error:
            raise OSError(str(error)) from None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
