"""The only module that uses torchft's private names. It checks for them before it wraps anything."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import socket
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainquake.probe.observer import Observer

_NEEDED = {
    "torchft.manager": (
        "Manager.start_quorum Manager.wait_quorum Manager.allreduce Manager.should_commit"
        " Manager._apply_pending_state_dict Manager._manager_state_dict ManagerClient._quorum"
        " ManagerClient.should_commit"
    ),
    "torchft.local_sgd": "LocalSGD._perform_sync _StreamingDiLoCoFragment.perform_sync",
    "torchft.checkpointing.http_transport": "HTTPTransport _streaming_save _streaming_load",
}
_NEEDED_ON_A_MANAGER = (
    "_client _pg _store _group_rank _group_world_size _checkpoint_transport _pending_state_dict"
    " _participating_replica_world_size"
)


def lighthouse_server() -> Any:
    """The class `LighthouseServer`, loaded without the seconds that importing torch would cost."""
    package = importlib.util.find_spec("torchft")
    folders = list(package.submodule_search_locations or []) if package else []
    spec = importlib.machinery.PathFinder.find_spec("torchft._torchft", folders)
    if spec is None:
        raise SystemExit(f"torchft is not installed for {sys.executable}")
    return importlib.util.module_from_spec(spec).LighthouseServer


def unknown_names() -> list[str]:
    """The names that the probe needs and this torchft lacks."""
    return [
        f"{module}.{name}"
        for module, names in _NEEDED.items()
        for name in _absent(importlib.import_module(module), names)
    ]


def wrap(observer: Observer) -> None:
    with observer.guard:
        if missing := unknown_names():
            _give_up(observer, missing)
        else:
            _Wrappers(observer)


def _absent(owner: object, names: str) -> list[str]:
    def find(name: str) -> object:
        return functools.reduce(lambda value, part: getattr(value, part, find), name.split("."), owner)

    return [name for name in names.split() if find(name) is find]


def _give_up(observer: Observer, missing: list[str]) -> None:
    from importlib.metadata import packages_distributions, version

    found = version(packages_distributions().get("torchft", ["torchft"])[0])
    observer.link.fail(f"it does not understand torchft {found}, which lacks {', '.join(missing)}")
    if not observer.link.is_open:
        observer.link.open(int(os.environ.get("RANK", 0)), lambda message: None)


def _around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` with `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


class _Client:
    """Stands in for a manager's client, which is native and so cannot be patched."""

    def __init__(self, client: Any, formed: Callable[[Any, int], None]) -> None:
        self._real = client
        self._formed = formed
        self.should_commit = client.should_commit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def _quorum(self, **kwargs: Any) -> Any:
        quorum = self._real._quorum(**kwargs)
        self._formed(quorum, kwargs["step"])
        return quorum


class _Wrappers:
    def __init__(self, observer: Observer) -> None:
        manager, local_sgd, http = (sys.modules[name] for name in _NEEDED)
        self.observer = observer
        self.http = http
        self.manager: Any = None
        self.replica_id = ""
        self.store: Any = None
        self.contributed = False
        self.committed = False
        self.reducing = threading.local()
        _around(manager.Manager, "__init__", self.construct)
        for name in ("start_quorum", "wait_quorum", "allreduce", "should_commit"):
            self.around_ours(manager.Manager, name, getattr(self, name))
        self.around_ours(manager.Manager, "_apply_pending_state_dict", self.apply_heal)
        self.around_ours(manager.Manager, "_manager_state_dict", self.donate)
        _around(local_sgd.LocalSGD, "__init__", self.construct_local_sgd)
        _around(local_sgd.LocalSGD, "_perform_sync", self.sync_local_sgd)
        _around(local_sgd._StreamingDiLoCoFragment, "__init__", self.construct_fragment)
        _around(local_sgd._StreamingDiLoCoFragment, "perform_sync", self.sync_fragment)
        # Here the connection is open and the body is still to come.
        _around(http, "_streaming_save", self.at_phase("sending-checkpoint"))
        _around(http, "_streaming_load", self.at_phase("receiving-checkpoint"))

    def around_ours(self, managers: type, name: str, wrapper: Callable[..., Any]) -> None:
        """For the adopted manager alone, call `wrapper` with a function that makes the original call."""
        original = getattr(managers, name)

        @functools.wraps(original)
        def wrapped(manager: Any, *args: Any, **kwargs: Any) -> Any:
            if manager is self.manager:
                return wrapper(functools.partial(original, manager, *args, **kwargs))
            return original(manager, *args, **kwargs)

        setattr(managers, name, wrapped)

    def at_phase(self, phase: str) -> Callable[..., Any]:
        def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.observer.reach(phase)
            return original(*args, **kwargs)

        return wrapper

    def construct(self, original: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
        with self.observer.guard:
            if "store_port" not in kwargs:
                self.host_store()
        original(manager, *args, **kwargs)
        with self.observer.guard:
            if missing := _absent(manager, _NEEDED_ON_A_MANAGER):
                _give_up(self.observer, [f"Manager.{name}" for name in missing])
            else:
                self.adopt(manager)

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

    def adopt(self, manager: Any) -> None:
        group, transport = manager._pg, manager._checkpoint_transport
        self.replica_id = manager._store.get("replica_id").decode()
        timeout = getattr(group, "_timeout", None)
        self.observer.joined(
            manager._group_rank,
            replica_id=self.replica_id,
            ranks=manager._group_world_size,
            group=type(group).__name__,
            collective_timeout=timeout.total_seconds() if isinstance(timeout, timedelta) else timeout,
        )
        manager._client = _Client(manager._client, self.quorum_formed)
        if group is not getattr(self.manager, "_pg", None):
            _around(group, "configure", self.at_phase("reconfigure"))
            self.observer.injections.replicas_gate.guard(group, lambda *_: True, group.abort)
        if not isinstance(transport, self.http.HTTPTransport):
            _around(transport, "send_checkpoint", self.at_phase("sending-checkpoint"))
            _around(transport, "recv_checkpoint", self.at_phase("receiving-checkpoint"))
        self.manager = manager

    def announce(self) -> None:
        """The lighthouse waits only for replicas that it has heard from, so make sure that it has."""
        from torchft.coordination import LighthouseClient

        # A job may use a lighthouse of its own.
        with contextlib.suppress(RuntimeError, TimeoutError, KeyError):
            LighthouseClient(os.environ["TORCHFT_LIGHTHOUSE"], timedelta(seconds=5)).heartbeat(
                self.replica_id
            )

    def start_quorum(self, proceed: Callable[[], Any]) -> Any:
        self.contributed = self.committed = False
        self.observer.round_begins(self.manager.current_step() + 1, self.announce)
        return proceed()

    def quorum_formed(self, quorum: Any, step: int) -> None:
        with self.observer.guard:
            members = list(quorum.replica_ids)
            store_host = quorum.max_replica_rank == self.manager._group_rank % quorum.max_world_size
            roles = {
                "donor": quorum.recover_dst_replica_ranks,
                "healer": quorum.heal,
                "store-host": store_host,
            }
            self.observer.quorum_formed(
                members,
                [role for role, holds in roles.items() if holds],
                quorum_id=quorum.quorum_id,
                step=step,
                max_step=quorum.max_step,
                **({"donor": members[quorum.recover_src_replica_rank]} if quorum.heal else {}),
            )

    def allreduce(self, proceed: Callable[[], Any]) -> Any:
        self.reducing.first = not self.contributed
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
            self.observer.reach("before-allreduce")
            self.observer.contributes(self.manager.is_participating())

    def should_commit(self, proceed: Callable[[], bool]) -> bool:
        self.observer.reach("before-commit")
        self.committed = proceed()
        step = self.manager.current_step() + (not self.committed)
        self.observer.voted(self.committed, step, self.manager._participating_replica_world_size)
        return self.committed

    def donate(self, proceed: Callable[[], Any]) -> Any:
        state = proceed()
        self.observer.report_state("sent", **self.observer.batches())
        return state

    def apply_heal(self, proceed: Callable[[], None]) -> None:
        self.manager.wait_quorum()
        received, parts = self.manager._pending_state_dict, []
        with self.observer.guard:
            # Loading may empty them.
            parts = [
                str(key)[:60]
                for state in (received or {}).get("user", {}).values()
                if isinstance(state, dict)
                for key in state
            ]
        proceed()
        if received is not None:
            self.observer.report_state("healed", parts=list(dict.fromkeys(parts))[:20])

    def construct_local_sgd(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self.observer.sync = "local-sgd"

    def construct_fragment(
        self, original: Callable[..., None], fragment: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(fragment, *args, **kwargs)
        with self.observer.guard:
            self.observer.sync = "diloco"
            self.observer.optimizers.outer.add(fragment._outer_optimizer)

    def sync_local_sgd(self, original: Callable[..., None], local: Any) -> None:
        original(local)
        if self.committed:
            self.observer.updated(lambda: (list(local._model.parameters()), []))

    def sync_fragment(self, original: Callable[..., bool], fragment: Any) -> bool:
        committed = original(fragment)
        if committed:
            # The live weights differ by design while fragments stream.
            self.observer.updated(lambda: (_last_synced(fragment), [fragment._outer_optimizer]))
        return committed


def _last_synced(fragment: Any) -> list[Any]:
    """A fragment's weights as of its last sync, in its outer optimizer's order."""
    groups = fragment._outer_optimizer.param_groups
    place = {id(each): n for n, each in enumerate(each for group in groups for each in group["params"])}
    named = sorted(
        fragment._model_fragment.named_parameters(), key=lambda item: place.get(id(item[1]), len(place))
    )
    return [fragment.original_parameters[name] for name, _ in named]
