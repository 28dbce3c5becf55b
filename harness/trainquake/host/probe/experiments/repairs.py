"""Copies a fault-free run's state at one step, and gives some of it back to a job that resumes from there.

Both happen at the top of the training loop. That is where a resumed job joins the path of one that went on,
after its own load and before anything is used. It is found by tracing the trainer's frames for a moment.
"""

from __future__ import annotations

import base64
import contextlib
import copy
import io
import os
import sys
import threading
from types import FrameType
from typing import Any

import torch

from trainquake.host.probe.agent_link.link import Link
from trainquake.host.probe.experiments import entropy
from trainquake.host.probe.experiments.tracing import Tracer, stop_tracing, trace
from trainquake.host.probe.state.inventory import Inventory
from trainquake.host.probe.state.parts import leaves
from trainquake.host.probe.state.paths import VariablePath, frames_of, is_users
from trainquake.host.probe.state.readings import Readings
from trainquake.host.probe.tensors.device import local
from trainquake.host.protocol import Fields, part_name
from trainquake.host.protocol.messages import Dump
from trainquake.host.protocol.settings import SETTINGS, dump_name
from trainquake.host.system.files import is_inside

#: Of one rank's copy, in bytes. The largest things are left out.
_LARGEST_DUMP = 64 << 20


class Dumper:
    def __init__(self, link: Link, readings: Readings) -> None:
        self._link, self._readings, self._inventory = link, readings, readings.inventory
        self._dump = b""
        self._held: Fields | None = None
        self._traced: list[FrameType] = []

    def backward(self) -> None:
        """Of a step that is to be dumped. A frame that later jumps to before this point begins the next."""
        self._traced = frames_of(threading.get_ident())
        trace(self._traced, self._watch_for_a_jump)

    def next_step_begins(self, rank: int, step: int) -> None:
        stop_tracing(self._traced)
        dump, self._dump, self._traced = self._dump or self._copy(None), b"", []
        if self._held:
            self._link.event("holding", moment="loop top", step=step, held=self._held)
        self._held = None
        self._link.send(Dump(dump_name(own_replica(), rank, step), base64.b64encode(dump).decode()))

    def _watch_for_a_jump(self, frame: FrameType) -> Tracer:
        last = backward = frame.f_lasti

        def on_line(frame: FrameType, event: str, _: Any) -> Tracer:
            nonlocal last
            if event == "line" and frame.f_lasti < backward <= last:
                with self._link.guard:
                    self._dump = self._copy((frame.f_code.co_filename, frame.f_lineno))
                    self._held = self._readings.everything()
            last = frame.f_lasti
            return on_line

        return on_line

    def _copy(self, loop_top: tuple[str, int] | None) -> bytes:
        state = {
            name: (tuple(each.path), each.value) for name, each in self._inventory.variables()[0].items()
        }
        state |= {
            part_name(part.owner, part.kind, part.group): ((), part.dump())
            for part in self._inventory.parts()
        }
        room, kept = _LARGEST_DUMP, {}
        for name in sorted(state, key=lambda name: _bytes(state[name][1])):
            if (room := room - _bytes(state[name][1])) >= 0:
                # Apart, so that one which cannot be pickled spoils no other.
                with contextlib.suppress(Exception):
                    kept[name] = state[name][0], _pickled(_plain(state[name][1]))
        return _pickled((loop_top, kept))


class Repairer:
    def __init__(self, link: Link, inventory: Inventory) -> None:
        self._link, self._inventory = link, inventory
        self._is_due, self._is_tracing = True, False
        self._loop_top: tuple[str, int] | None = None
        self._values: dict[str, tuple[VariablePath | None, Any]] | None = None
        sys.addaudithook(self._audit)

    def checkpoint_is_read(self) -> None:
        if self._is_due and not self._is_tracing and threading.get_ident() == self._inventory.thread:
            self._is_tracing = True
            with self._link.guard:
                self._read_dump()
                frames = filter(self._is_followed, frames_of(threading.get_ident()))
                trace(frames, lambda _: self._on_line, self._on_call)

    def about_to_train(self) -> None:
        """After a warm-up, the checkpoint is still to come."""
        if self._is_due and self._is_tracing:
            self._repair_all()

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._is_due and isinstance(arguments[0], str | os.PathLike):
            is_read = arguments[2] & os.O_ACCMODE == os.O_RDONLY
            if is_read and is_inside(os.path.abspath(arguments[0]), SETTINGS.run_dir):
                self.checkpoint_is_read()

    def _read_dump(self) -> None:
        step = SETTINGS.experiment.repaired_starts[entropy.start_name()]
        rank = int(os.environ.get("LOCAL_RANK", 0))
        folder = os.path.dirname(os.environ["TRAINQUAKE_AGENT"])
        with (
            contextlib.suppress(FileNotFoundError),
            open(os.path.join(folder, dump_name(own_replica(), rank, step)), "rb") as file,
        ):
            self._loop_top, kept = _unpickled(file.read())
            wanted = (name for name in SETTINGS.experiment.repairs if name in kept)
            self._values = {
                name: (VariablePath(*kept[name][0]) if kept[name][0] else None, _unpickled(kept[name][1]))
                for name in wanted
            }

    def _is_followed(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        return is_users(file) or (self._loop_top is not None and file == self._loop_top[0])

    def _on_call(self, frame: FrameType, *_: Any) -> Tracer | None:
        return self._on_line if self._is_followed(frame) else None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Tracer | None:
        with self._link.guard:
            if self._is_due and (frame.f_code.co_filename, frame.f_lineno) == self._loop_top:
                self._repair_all()
            # On its way to the loop the job may work out more from a number, such as its place in the data.
            for path, value in (self._values or {}).values() if self._is_due else ():
                if (
                    path
                    and type(value) in (int, float)
                    and type(path.follow(self._inventory.thread)) in (int, float)
                ):
                    path.assign(self._inventory.thread, value)
            # Before Python 3.13, a tracer's return writes this frame's last snapshot of its locals back.
            frame.f_locals  # noqa: B018
        return self._on_line if self._is_due else None

    def _repair_all(self) -> None:
        self._is_due, thread = False, self._inventory.thread
        parts = {
            part_name(part.owner, part.kind, part.group): part
            for part in self._inventory.parts(look_again=True)
        }
        stop_tracing(frames_of(thread))
        with torch.no_grad():
            for name, (path, value) in (self._values or {}).items():
                if path is not None:
                    path.assign(thread, _put_into(path.follow(thread), value))
                elif name in parts:
                    parts[name].restore(value)


def _put_into(held: Any, value: Any) -> Any:
    """In place where it can be, since other variables may refer to the same thing."""
    if isinstance(held, torch.Tensor) and isinstance(value, torch.Tensor):
        if local(held).shape != value.shape:
            return value.to(held.device)
        local(held).data.copy_(value)
    elif isinstance(held, dict) and isinstance(value, dict):
        held.update({key: _put_into(held.get(key), inner) for key, inner in value.items()})
    elif isinstance(held, list) and isinstance(value, list) and len(held) == len(value):
        held[:] = map(_put_into, held, value)
    else:
        return value
    return held


def _plain(value: Any) -> Any:
    """With each tensor as its own shard, and with no graph."""
    if isinstance(value, torch.Tensor):
        return local(value.detach()).clone()
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    return list(map(_plain, value)) if type(value) is list else copy.copy(value)


def _bytes(value: Any) -> int:
    return sum(
        local(leaf).nbytes
        for _, leaf in leaves(value)
        if isinstance(leaf, torch.Tensor) and not leaf.is_sparse
    )


def _pickled(value: Any) -> bytes:
    _unwatched(torch.save)(value, file := io.BytesIO())
    return file.getvalue()


def _unpickled(data: bytes) -> Any:
    return _unwatched(torch.load)(io.BytesIO(data), weights_only=False)


def _unwatched(function: Any) -> Any:
    return getattr(function, "__wrapped__", function)


def own_replica() -> int:
    return int(os.environ["TRAINQUAKE_ATTEMPT"].partition("/")[0])
