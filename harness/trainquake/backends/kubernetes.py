"""A pod for each host."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os

from trainquake.backends import Host, Waiting
from trainquake.backends.ledger import Ledger
from trainquake.backends.mounts import owner_of
from trainquake.backends.remote import RUN_LABEL, Names, validate_remote
from trainquake.backends.streams import Stream
from trainquake.errors import BackendError, BadInput
from trainquake.host.protocol import Component, is_service
from trainquake.scenario.models import Profile
from trainquake.scenario.plan import Plan

if importlib.util.find_spec("kubernetes") is None:
    raise BadInput("the kubernetes backend needs Kubernetes' client: pip install kubernetes")

from trainquake.backends import pod_resources, pod_streams, pods
from trainquake.backends.kubernetes_api import ApiServer, OverQuota

#: The verb, and the part of a pod, of each right in containers/kubernetes-role.yaml.
_RIGHTS = (("create", ""), ("get", ""), ("list", ""), ("delete", ""), ("get", "exec"))
_TO_LOSE_HOSTS = ("create", "eviction")
#: For how many seconds errors are ridden out: before a run, in removing pods, and in asking why one is gone.
#: While a pod is being made, that is the profile's wait.
PREFLIGHT_WAIT, _REMOVAL_WAIT, _REASON_WAIT = 30.0, 120.0, 5.0


class KubernetesBackend:
    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        self._plan = plan
        self._config = plan.profile.kubernetes
        self._ledger = ledger
        self._names = Names()
        self._server = ApiServer(self._config)
        #: By name, the pods that the run holds, and those that the server has yet to evict.
        self._pods: dict[str, pods.Document] = {}
        self._to_evict: set[str] = set()
        ledger.open()
        # The user may have switched contexts by the time of a cleanup.
        access = self._server.access
        ledger.enter(access.context, access.namespace, *access.files)

    @staticmethod
    def validate(plan: Plan) -> None:
        validate_remote(plan, isolated=True, services_keep_their_addresses=False)
        pod_resources.validate(plan.profile.kubernetes)

    @staticmethod
    def preflight(plan: Plan) -> None:
        try:
            with contextlib.closing(ApiServer(plan.profile.kubernetes)) as server:
                waiting = Waiting.for_an_answer(PREFLIGHT_WAIT)
                _check_rights(plan, server, waiting)
                _try_pods(plan, server, waiting)
        except BackendError as error:
            raise BadInput(str(error)) from None

    @staticmethod
    def sweep(profile: Profile, run: str, entries: list[list[str]]) -> int:
        for context, namespace, *files in entries:
            used = {"context": context or None, "namespace": namespace}
            used |= {"kubeconfig": os.pathsep.join(files)} if files else {}
            with contextlib.closing(ApiServer(profile.kubernetes.model_copy(update=used))) as server:
                waiting = Waiting.for_an_answer(_REMOVAL_WAIT)
                names = server.labelled(f"{RUN_LABEL}={run}", waiting)
                for name in names:
                    server.delete(name, waiting)
                for name in names:
                    server.await_gone(name, waiting)
            return len(names)
        return 0

    def acquire(self, component: Component, waiting: Waiting) -> list[Host]:
        name = self._names.next(component)
        wanted = pods.manifest(self._plan, self._ledger.run, name, is_service(component))
        pod = self._server.create(wanted, waiting, self._pods.values())
        pod_name = pod["metadata"]["name"]
        self._pods[pod_name] = pod
        while not pods.is_running(pod):
            waiting.pause(f"pod {pod_name}: {pods.why_pending(pod)}")
            pod = self._server.read(pod_name, waiting)
            if end_reason := _end_reason_of(pod_name, pod):
                raise BackendError(end_reason)
        interface = self._config.interface or ""
        host = Host(
            f"{name}@{pod['spec']['nodeName']}",
            functools.partial(self._dial, pod_name),
            True,
            pod_name,
            "" if interface else pod["status"]["podIP"],
            interface,
            owner=None if self._config.user else owner_of(self._config.mounts),
            end_reason=functools.partial(self._end_reason, pod_name),
        )
        return [host]

    def lose(self, hosts: list[Host]) -> str:
        name = hosts[0].socket
        del self._pods[name]
        try:
            self._server.evict(name, Waiting.for_an_answer(0))
        except BackendError:
            # Waiting here would hold up the controller, and count as recovery. The agent ends the pod anyway.
            self._to_evict.add(name)
        return f"the pod {name} was evicted"

    def release(self, hosts: list[Host]) -> None:
        name, waiting = hosts[0].socket, Waiting.for_an_answer(_REMOVAL_WAIT)
        if name in self._to_evict:
            self._server.evict(name, waiting)
        self._server.await_gone(name, waiting)

    def close(self) -> None:
        self._server.close()

    def _dial(self, pod: str, arguments: list[str]) -> Stream:
        return pod_streams.execute(self._server.access, pod, [*pods.python_of(self._plan), *arguments])

    def _end_reason(self, pod: str) -> str:
        with contextlib.suppress(BackendError):
            return _end_reason_of(pod, self._server.read(pod, Waiting.for_an_answer(_REASON_WAIT)))
        return ""


def _check_rights(plan: Plan, server: ApiServer, waiting: Waiting) -> None:
    for verb, part in (*_RIGHTS, _TO_LOSE_HOSTS) if plan.loses_hosts else _RIGHTS:
        if not server.allows(verb, part, waiting):
            right = f"{verb} {'/'.join(filter(None, ('pods', part)))}"
            raise BadInput(
                f"you may not {right} in the namespace {server.namespace!r};"
                " see containers/kubernetes-role.yaml",
                "kubernetes.namespace",
            )


def _try_pods(plan: Plan, server: ApiServer, waiting: Waiting) -> None:
    run = f"trainquake-{os.urandom(5).hex()}"
    for name in ("replica", *plan.services):
        for_a_service = name in plan.services
        try:
            server.try_out(pods.manifest(plan, run, name, for_a_service), waiting)
        except BackendError as error:
            raise BackendError(f"{error}{pod_resources.advice(str(error), for_a_service)}") from None
    # The server adds up what the quotas count, so we need no right to read them.
    try:
        server.try_out(pods.all_in_one(plan, run), waiting)
    except OverQuota:
        raise
    except BackendError:
        # A rule about the size of one pod, which says nothing about the real ones.
        pass


def _end_reason_of(name: str, pod: pods.Document) -> str:
    wrong = pods.what_went_wrong(pod) if pod else "was deleted, and not by trainquake"
    return wrong and f"the pod {name} {wrong}"
