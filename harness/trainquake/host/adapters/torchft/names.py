"""Every name of torchft's that the probe uses. It reaches them through a `View`, so none goes unchecked."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

#: "old|new" is a name that was changed between versions, and "name?" one that only some versions have.
_IMPORTED = {
    "torchft.manager:Manager": (
        "__init__ start_quorum wait_quorum allreduce should_commit _apply_pending_state_dict"
        " _manager_state_dict current_step is_participating"
    ),
    "torchft._torchft:ManagerClient": "_quorum should_commit",
    "torchft._torchft:LighthouseClient": "heartbeat",
    "torchft._torchft:QuorumResult": (
        "quorum_id replica_ids replica_rank max_step max_replica_rank max_world_size heal"
        " recover_src_replica_rank recover_dst_replica_ranks reconfigure_handles?"
    ),
    "torchft.process_group:ProcessGroup": "configure|reconfigure abort allreduce",
    "torchft.process_group:ProcessGroupNCCL": "_create_pg",
    "torchft.local_sgd:LocalSGD": "__init__ _perform_sync",
    "torchft.local_sgd:_StreamingDiLoCoFragment": "__init__ perform_sync _save_grads _set_grads",
    "torchft.checkpointing.transport:CheckpointTransport": "send_checkpoint recv_checkpoint",
    "torchft.checkpointing.http_transport:": "HTTPTransport _streaming_save _streaming_load",
}
#: What an instance has beyond its class. These can be checked only once there is one.
_ON_INSTANCES = {
    "Manager": (
        "_client _pg _store _group_rank _group_world_size _checkpoint_transport _pending_state_dict"
        " _participating_replica_world_size _timeout? _quorum_timeout?"
    ),
    "ProcessGroup": "_timeout?",
    "LocalSGD": "_model",
    "_StreamingDiLoCoFragment": "_outer_optimizer _model_fragment original_parameters _grads",
}
_PLACES = {place.rstrip(":").replace(":", ".").rpartition(".")[2]: place for place in _IMPORTED}


class NotUnderstood(Exception):
    def __init__(self, missing: list[str]) -> None:
        super().__init__(f"which lacks {', '.join(missing)}")
        self.missing = missing


class View:
    """Stands for an object of torchft's, and lets through only the names that it has checked."""

    target: Any
    _spellings: dict[str, str | None]

    def __init__(self, target: Any, label: str, names: str) -> None:
        spellings, missing = {}, []
        for entry in names.split():
            choices = entry.rstrip("?").split("|")
            spellings[choices[0]] = found = next((name for name in choices if hasattr(target, name)), None)
            if found is None and not entry.endswith("?"):
                missing.append(f"{label}.{' or '.join(choices)}")
        if missing:
            raise NotUnderstood(missing)
        vars(self).update(target=target, _spellings=spellings)

    def __getattr__(self, name: str) -> Any:
        spelling = self._spellings[name]
        return spelling and getattr(self.target, spelling)

    def of(self, instance: Any) -> View:
        """The same view of an instance of this class, which needs no second check."""
        view = object.__new__(View)
        vars(view).update(target=instance, _spellings=self._spellings)
        return view

    def replace(self, name: str, make: Callable[[Any], Any]) -> None:
        """Set it to what `make` makes of its present value."""
        spelling = self._spellings[name]
        assert spelling is not None
        setattr(self.target, spelling, make(getattr(self.target, spelling)))


def imported(name: str) -> View:
    """A class or a module, by the last part of its name."""
    place = _PLACES[name]
    module, _, member = place.partition(":")
    label = place.rstrip(":").replace(":", ".")
    try:
        found = importlib.import_module(module)
        found = getattr(found, member) if member else found
    except (ImportError, AttributeError):
        raise NotUnderstood([label]) from None
    return View(found, label, _IMPORTED[place])


def instance(target: Any, kind: str) -> View:
    return View(target, type(target).__name__, f"{_IMPORTED[_PLACES[kind]]} {_ON_INSTANCES.get(kind, '')}")


def unknown_names() -> list[str]:
    """The names that the probe needs and this torchft lacks, as far as importing it shows."""
    missing = []
    for name in _PLACES:
        try:
            imported(name)
        except NotUnderstood as error:
            missing += error.missing
    return missing
