"""The only module that uses torchft's private names, all of which are declared in `names.py`."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import itertools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from trainquake.host.adapters.torchft import (
    DONOR,
    HEALER,
    RECEIVING,
    RECONFIGURE,
    SENDING,
    STORE_HOST,
    TERMS,
    launched_lighthouse,
    watchdog,
)
from trainquake.host.adapters.torchft.names import NotUnderstood, View, imported, instance, unknown_names
from trainquake.host.injectors.collective_hook import between_replicas
from trainquake.host.probe import imports
from trainquake.host.probe.agent_link.link import Guard
from trainquake.host.protocol import APPLIED, LAUNCHER_VARIABLE, MADE
from trainquake.host.system.machine import versions

if TYPE_CHECKING:
    from trainquake.host.probe.observer import Observer

_UPDATES_WITHOUT_TORCHFT = 3
_NO_TORCHFT = (
    'the command trains without torchft; set job.stack = "pytorch". If it does use torchft later on,'
    ' set job.stack = "torchft"'
)
_OLDER_LIGHTHOUSE = (
    "the lighthouse's torchft is older than the job's, and passes on no reconfigure_handles;"
    " install the job's torchft for the Python that runs trainquake's agents too"
)


def lighthouse_server() -> Any:
    """The class `LighthouseServer`, loaded without the seconds that importing torch would cost."""
    package = importlib.util.find_spec("torchft")
    folders = list(package.submodule_search_locations or []) if package else []
    spec = importlib.machinery.PathFinder.find_spec("torchft._torchft", folders)
    if spec is None:
        raise SystemExit(f"torchft is not installed for {sys.executable}")
    return importlib.util.module_from_spec(spec).LighthouseServer


def install(observer: Observer) -> None:
    if LAUNCHER_VARIABLE in os.environ and launched_lighthouse.is_this_process():
        imports.after("torchft", launched_lighthouse.register)
        return
    imports.after("torchft", lambda: wrap(observer))
    if "TRAINQUAKE_STACK_IS_DEFAULT" in os.environ:
        imports.after("torch", lambda: _refuse_training_without_torchft(observer))


def _refuse_training_without_torchft(observer: Observer) -> None:
    from trainquake.host.probe.state.training import watch_updates

    updates = itertools.count(1)

    def updated(_: object) -> None:
        if "torchft" not in sys.modules and next(updates) == _UPDATES_WITHOUT_TORCHFT:
            observer.link.refuse(_NO_TORCHFT, "no-torchft")

    watch_updates(lambda args, kwargs: None, updated)


def wrap(observer: Observer) -> None:
    with _Understanding(observer):
        if missing := unknown_names():
            raise NotUnderstood(missing)
        _Wrappers(observer)


class _Understanding(Guard):
    """A rank that the probe cannot follow would only wait for a timeout, so any error here ends the run."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(self._refuse)
        self._link = observer.link

    def describe(self, error: Exception) -> str:
        return f", {error}" if isinstance(error, NotUnderstood) else f": {super().describe(error)}"

    def _refuse(self, cause: str) -> None:
        version = versions(sys.path).get("torchft", "of unknown version")
        self._link.refuse(
            f"the probe does not understand torchft {version}{cause}; upgrade trainquake, or use torchft 0.2"
        )


def _around(owner: View, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` with `wrapper`, which gets the original as its first argument."""

    def around(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        return wrapped

    owner.replace(name, around)


class _Client:
    """Stands in for a manager's client, which is native and so cannot be patched."""

    def __init__(self, client: Any, formed: Callable[[Any], None]) -> None:
        self._real = instance(client, "ManagerClient")
        self._formed = formed
        self.should_commit = self._real.should_commit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real.target, name)

    def _quorum(self, *args: Any, **kwargs: Any) -> Any:
        quorum = self._real._quorum(*args, **kwargs)
        self._formed(quorum)
        return quorum


class _Wrappers:
    #: Of the manager that the probe follows.
    manager: View

    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        self.understanding = _Understanding(observer)
        self.adopted: Any = None
        self.quorums = imported("QuorumResult")
        self.replica_id = self.lighthouse = ""
        self.store: Any = None
        self.contributed = False
        self.committed = False
        self.watches_gradients = False
        self.reducing = threading.local()
        managers, local_sgd = imported("Manager"), imported("LocalSGD")
        fragments, http = imported("_StreamingDiLoCoFragment"), imported("http_transport")
        _around(managers, "__init__", self.construct)
        for name in ("start_quorum", "wait_quorum", "allreduce", "should_commit"):
            self.around_ours(managers, name, getattr(self, name))
        self.around_ours(managers, "_apply_pending_state_dict", self.apply_heal)
        self.around_ours(managers, "_manager_state_dict", self.donate)
        _around(imported("ProcessGroupNCCL"), "_create_pg", self.create_nccl_group)
        _around(local_sgd, "__init__", self.construct_local_sgd)
        _around(local_sgd, "_perform_sync", self.sync_local_sgd)
        _around(fragments, "__init__", self.construct_fragment)
        _around(fragments, "perform_sync", self.sync_fragment)
        _around(fragments, "_save_grads", self.make_pseudo_gradient)
        _around(fragments, "_set_grads", self.apply_pseudo_gradient)
        with observer.guard:
            observer.gradients.install()
            observer.commits.compares_variables = True
        # Here the connection is open and the body is still to come.
        _around(http, "_streaming_save", self.at_phase(SENDING.name))
        _around(http, "_streaming_load", self.at_phase(RECEIVING.name))

    def around_ours(self, managers: View, name: str, wrapper: Callable[..., Any]) -> None:
        """For the adopted manager alone, call `wrapper` with a function that makes the original call."""

        def around(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def wrapped(manager: Any, *args: Any, **kwargs: Any) -> Any:
                if manager is self.adopted:
                    return wrapper(functools.partial(original, manager, *args, **kwargs))
                return original(manager, *args, **kwargs)

            return wrapped

        managers.replace(name, around)

    def at_phase(self, phase: str) -> Callable[..., Any]:
        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.observer.reach(phase)
            return original(*args, **kwargs)

        return wrapper

    def construct(self, original: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
        self.lighthouse = kwargs.get("lighthouse_addr") or os.environ.get("TORCHFT_LIGHTHOUSE", "")
        with self.observer.guard:
            if "store_port" not in kwargs:
                self.host_store()
        original(manager, *args, **kwargs)
        with self.understanding:
            self.adopt(instance(manager, "Manager"))

    def host_store(self) -> None:
        """A script written for torchrun expects its launcher to host the store, and here that is us."""
        port = os.environ.get("MASTER_PORT", "")
        if port != os.environ.get("TRAINQUAKE_PORT") or "TORCHELASTIC_RUN_ID" in os.environ:
            return
        with socket.socket() as sock:
            taken = sock.connect_ex(("127.0.0.1", int(port))) == 0
        if not taken and os.environ.get("RANK") == "0":
            store = sys.modules["torch.distributed"].TCPStore
            address = os.environ["MASTER_ADDR"]
            self.store = store(address, int(port), is_master=True, wait_for_workers=False, multi_tenant=True)

    def adopt(self, manager: View) -> None:
        group = instance(manager._pg, "ProcessGroup")
        transport = instance(manager._checkpoint_transport, "CheckpointTransport")
        # The store would wait for a key that is not there.
        if not manager._store.check(["replica_id"]):
            raise NotUnderstood(['the key "replica_id" in its store'])
        self.replica_id = manager._store.get("replica_id").decode()
        self.observer.link.replica_id = self.replica_id
        self.observer.joined(
            manager._group_rank,
            manager.current_step,
            replica_id=self.replica_id,
            ranks=manager._group_world_size,
            group=type(group.target).__name__,
            collective_timeout=_seconds(group._timeout),
            quorum_timeout=_seconds(manager._quorum_timeout),
            manager_timeout=_seconds(manager._timeout),
        )
        manager.replace("_client", lambda client: _Client(client, self.quorum_formed))
        if self.adopted is None or group.target is not self.manager._pg:
            self.hook_into(group)
        _around(transport, "recv_checkpoint", self.receive)
        if not isinstance(transport.target, imported("http_transport").HTTPTransport):
            _around(transport, "send_checkpoint", self.at_phase(SENDING.name))
            _around(transport, "recv_checkpoint", self.at_phase(RECEIVING.name))
        self.manager, self.adopted = manager, manager.target

    def hook_into(self, group: View) -> None:
        hook, target = self.observer.faults.replicas_hook, group.target
        if isinstance(target, imported("ProcessGroup").target):
            _around(group, "configure", self.at_phase(RECONFIGURE.name))
            hook.install(target, lambda *_: True, group.abort)
            return

        # One of torch's own takes no new attributes, so its class is wrapped.
        def reconfigure(original: Callable[..., Any], own: Any, *args: Any, **kwargs: Any) -> Any:
            if own is target:
                self.observer.reach(RECONFIGURE.name)
            return original(own, *args, **kwargs)

        _around(instance(type(target), "ProcessGroup"), "configure", reconfigure)
        hook.install(type(target), lambda own, *_: own is target, group.abort)
        between_replicas.append(target)

    def create_nccl_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.observer.guard:
            for text in watchdog.exposures(os.environ):
                self.observer.link.event("warned", text=text)
        return original(*args, **kwargs)

    def announce(self) -> None:
        """The lighthouse waits only for replicas that it has heard from, so make sure that it has."""
        # Only rank 0 needs to be told of the lighthouse.
        with contextlib.suppress(RuntimeError, TimeoutError):
            client = imported("LighthouseClient").target(self.lighthouse, timedelta(seconds=5))
            instance(client, "LighthouseClient").heartbeat(self.replica_id)

    def start_quorum(self, proceed: Callable[[], Any]) -> Any:
        self.contributed = self.committed = False
        self.watch_gradients()
        self.observer.round_begins(self.manager.current_step() + 1, self.announce)
        return proceed()

    def watch_gradients(self) -> None:
        if self.observer.sync == "ddp" and not self.watches_gradients:
            with self.observer.guard:
                self.watches_gradients = bool(trained := self.observer.inventory.trained())
                self.observer.gradients.watch(trained)
                if trained:
                    # A pass before the first quorum is a warm-up, and no step trains on its batch.
                    self.observer.drop_passes()

    def quorum_formed(self, result: Any) -> None:
        with self.understanding:
            quorum = self.quorums.of(result)
            members, handles = list(quorum.replica_ids), quorum.reconfigure_handles
            if handles is None:
                store_host = quorum.max_replica_rank == self.manager._group_rank % quorum.max_world_size
            else:
                # After 0.2, the first member hosts every rank's rendezvous.
                store_host = quorum.replica_rank == 0
                if not all(handles):
                    self.observer.link.refuse(_OLDER_LIGHTHOUSE)
            roles = {
                DONOR: quorum.recover_dst_replica_ranks,
                HEALER: quorum.heal,
                STORE_HOST: store_host,
            }
            self.observer.step_started(
                members,
                [role for role, holds in roles.items() if holds],
                leads=store_host,
                group_id=quorum.quorum_id,
                step=self.manager.current_step(),
                max_step=quorum.max_step,
                **({"peer": members[quorum.recover_src_replica_rank]} if quorum.heal else {}),
            )

    def allreduce(self, proceed: functools.partial[Any]) -> Any:
        self.reducing.first = not self.contributed
        with self.observer.guard:
            self.observer.gradients.entering_allreduce((*proceed.args, proceed.keywords.get("tensor"))[1])
        try:
            work = proceed()
            if self.reducing.first:
                # After an error torchft sends nothing. The round's samples have still been used.
                self.contributed = True
                self.observer.contributes(False)
            return work
        finally:
            self.reducing.first = False

    def wait_quorum(self, proceed: Callable[[], Any]) -> None:
        # `allreduce` skips its work after an error, so waiting ahead of it would change what it does.
        proceed()
        if getattr(self.reducing, "first", False):
            self.reducing.first, self.contributed = False, True
            self.observer.reach(TERMS.before_reduce)
            self.observer.contributes(self.manager.is_participating())

    def should_commit(self, proceed: Callable[[], bool]) -> bool:
        self.observer.reach(TERMS.before_commit)
        self.committed = proceed()
        step = self.manager.current_step() + (not self.committed)
        self.observer.step_ended(self.committed, step, self.manager._participating_replica_world_size)
        return self.committed

    def donate(self, proceed: Callable[[], Any]) -> Any:
        began, state = time.monotonic(), proceed()
        took = time.monotonic() - began
        with self.observer.guard:
            self.observer.transfers.sent(_users_part(state), seconds=took, **self.observer.batches())
        return state

    def receive(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        began, state = time.monotonic(), original(*args, **kwargs)
        with self.observer.guard:
            self.observer.transfers.received(state, time.monotonic() - began)
        return state

    def apply_heal(self, proceed: Callable[[], None]) -> None:
        self.manager.wait_quorum()
        received, parts, healed = self.manager._pending_state_dict, [], None
        with self.observer.guard:
            if received is not None:
                # Loading may empty them.
                states = [each for each in received["user"].values() if isinstance(each, dict)]
                parts = list(dict.fromkeys(str(key)[:60] for state in states for key in state))[:20]
                healed = self.observer.transfers.before_heal(_users_part(received))
        # Loading may replace the parameters.
        began, self.watches_gradients = time.monotonic(), False
        proceed()
        with self.observer.guard:
            if healed is not None:
                healed(parts=parts, seconds=time.monotonic() - began)

    def construct_local_sgd(
        self, original: Callable[..., None], local: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(local, *args, **kwargs)
        with self.understanding:
            self.observer.sync = "local-sgd"
            self.observer.optimizers.synced += instance(local, "LocalSGD")._model.parameters()

    def construct_fragment(
        self, original: Callable[..., None], fragment: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(fragment, *args, **kwargs)
        with self.understanding:
            self.observer.sync = "diloco"
            own = instance(fragment, "_StreamingDiLoCoFragment")
            self.observer.optimizers.outer.add(own._outer_optimizer)
            self.observer.optimizers.synced += own._model_fragment.parameters()

    def sync_local_sgd(self, original: Callable[..., Any], local: Any, *args: Any, **kwargs: Any) -> Any:
        weights = list(instance(local, "LocalSGD")._model.parameters())
        self.sketch(MADE, weights)
        result = original(local, *args, **kwargs)
        if self.committed:
            self.sketch(APPLIED, weights)
            self.observer.updated(lambda: (weights, []))
        return result

    def make_pseudo_gradient(self, original: Callable[..., None], fragment: Any) -> None:
        original(fragment)
        self.sketch(MADE, list(instance(fragment, "_StreamingDiLoCoFragment")._grads.values()))

    def apply_pseudo_gradient(self, original: Callable[..., None], fragment: Any) -> None:
        self.sketch(APPLIED, list(instance(fragment, "_StreamingDiLoCoFragment")._grads.values()))
        original(fragment)

    def sketch(self, stage: str, tensors: list[Any]) -> None:
        with self.observer.guard:
            self.observer.gradients.note(stage, tensors)

    def sync_fragment(self, original: Callable[..., Any], fragment: Any, *args: Any, **kwargs: Any) -> Any:
        committed = original(fragment, *args, **kwargs)
        if committed:
            # The live weights differ by design while fragments stream.
            self.observer.updated(lambda: _last_synced(instance(fragment, "_StreamingDiLoCoFragment")))
        return committed


def _seconds(timeout: timedelta | float | None) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def _users_part(state: dict[str, Any]) -> dict[Any, Any]:
    """Without the two keys under which torchft keeps what the job's own `state_dict` function returns."""
    found = dict(state["user"])
    for key in ("default", "set_state_dict_fns"):
        if isinstance(found.get(key), dict):
            found = {**found.pop(key), **found}
    return found


def _last_synced(fragment: View) -> tuple[list[Any], list[Any]]:
    """A fragment's weights as of its last sync, in its outer optimizer's order, and that optimizer."""
    groups = fragment._outer_optimizer.param_groups
    place = {id(each): n for n, each in enumerate(each for group in groups for each in group["params"])}
    named = sorted(
        fragment._model_fragment.named_parameters(), key=lambda item: place.get(id(item[1]), len(place))
    )
    return [fragment.original_parameters[name] for name, _ in named], [fragment._outer_optimizer]
