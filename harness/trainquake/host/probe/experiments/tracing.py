"""Follows frames of the trainer's line by line."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

Tracer = Callable[[FrameType, str, Any], Any]


def trace(
    frames: Iterable[FrameType],
    tracer_of: Callable[[FrameType], Tracer],
    of_new_frames: Tracer = lambda *_: None,
) -> None:
    for frame in frames:
        frame.f_trace = tracer_of(frame)
    sys.settrace(of_new_frames)


def stop_tracing(frames: Iterable[FrameType]) -> None:
    sys.settrace(None)
    for frame in frames:
        frame.f_trace = None
