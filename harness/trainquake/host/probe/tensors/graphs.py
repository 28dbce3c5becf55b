"""Follows training that is replayed from a CUDA or HIP graph.

The trainer's Python runs once, at the capture, when nothing is computed. A replay computes, and runs no
Python. So the probe's hooks only take notes during a capture, and act on them at each replay.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainquake.host.probe.tensors.device import local


@dataclass
class _GraphNotes:
    before: list[Callable[[], object]] = field(default_factory=list)
    after: list[Callable[[], object]] = field(default_factory=list)
    #: The hooks that have noted an update. After the first, all notes go `after`.
    updates: set[tuple[object, int]] = field(default_factory=set)
    #: How many of `after` come before the graph's last step, where it has several.
    of_earlier_steps: int = 0


#: Of the capture that is under way.
_notes: _GraphNotes | None = None
_is_ahead = False


def watch(before_capture: Callable[[], None]) -> None:
    kind = sys.modules["torch"].cuda.CUDAGraph
    begin, end, replay = kind.capture_begin, kind.capture_end, kind.replay
    captured: weakref.WeakKeyDictionary[Any, _GraphNotes] = weakref.WeakKeyDictionary()

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        global _notes
        before_capture()
        begin(graph, *args, **kwargs)
        _notes = captured[graph] = _GraphNotes()

    @functools.wraps(end)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> None:
        global _notes
        _notes = None
        end(graph, *args, **kwargs)

    @functools.wraps(replay)
    def watched_replay(graph: Any, *args: Any, **kwargs: Any) -> None:
        global _is_ahead
        notes = captured.get(graph) or _GraphNotes()
        for call in notes.before:
            before_launch(call)
        replay(graph, *args, **kwargs)
        try:
            for index, call in enumerate(notes.after):
                _is_ahead = index < notes.of_earlier_steps
                after_launch(call)
        finally:
            _is_ahead = False

    kind.capture_begin, kind.capture_end, kind.replay = capture_begin, capture_end, watched_replay


def is_capturing() -> bool:
    return _notes is not None and bool(sys.modules["torch"].cuda.is_current_stream_capturing())


def is_ahead() -> bool:
    """Whether the state is already that of a later step than the one being reported."""
    return _is_ahead


def before_launch(call: Callable[[], object]) -> None:
    """Call it now; or during a capture, just before each replay."""
    if _notes is None or not is_capturing():
        call()
    else:
        (_notes.after if _notes.updates else _notes.before).append(call)


def after_launch(call: Callable[..., object], *args: Any) -> None:
    """Call it now; or during a capture, just after each replay, with what those tensors were in that one."""
    if _notes is None or not is_capturing():
        call(*args)
    else:
        _notes.after.append(functools.partial(call, *map(_kept, args)))


def after_update(call: Callable[[Any], object], optimizer: Any) -> None:
    if _notes is not None and is_capturing():
        if (call, id(optimizer)) in _notes.updates:
            _notes.of_earlier_steps = len(_notes.after)
            _notes.updates.clear()
        _notes.updates.add((call, id(optimizer)))
    after_launch(call, optimizer)


def _kept(value: Any) -> Any:
    """The copy becomes part of the graph, so each replay fills it."""
    if type(value) is list:
        return list(map(_kept, value))
    if type(value) is dict:
        return {key: _kept(item) for key, item in value.items()}
    return local(value).detach().clone() if isinstance(value, sys.modules["torch"].Tensor) else value
