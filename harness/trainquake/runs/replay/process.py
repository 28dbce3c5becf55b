"""The process that replays.

Its arguments are the run's folder, the script to read, the file to write the gaps to, and, if it is to begin
before there is a script, the subject.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch

from trainquake.host.replay import TOLERANCE, Replayable
from trainquake.host.replay.sketch import PARAMETERS, flat, sketch
from trainquake.runs.replay import simulation
from trainquake.runs.replay.feed import Feed
from trainquake.runs.replay.script import ScriptRound, Subject


def _function(name: str) -> Callable[[Any], Replayable]:
    where, _, function = name.rpartition(":")
    if where.endswith(".py"):
        sys.path.insert(0, os.path.dirname(where))
    names = runpy.run_path(where) if where.endswith(".py") else vars(importlib.import_module(where))
    if function not in names:
        raise SystemExit(f"{where} has no function {function}")
    found: Callable[[Any], Replayable] = names[function]
    return found


def _widest_gap(
    each: ScriptRound, parameters: list[Any], optimizers: list[Any], sync: str
) -> tuple[str, float]:
    assert each.sketch is not None
    own, gaps = sketch(parameters, optimizers), {}
    for part in own.keys() | each.sketch.keys():
        ours, theirs = own.get(part), each.sketch.get(part)
        apart = max(abs(a - b) for a, b in zip(ours, theirs, strict=True)) if ours and theirs else math.inf
        # An outer optimizer's state is made of differences of weights, so it has their rounding errors.
        size = own.get(part if sync == "ddp" else PARAMETERS)
        gaps[part] = apart / max(size[0] if size else 0, 1e-30)
    if each.weights is not None:
        held, mine = (
            torch.frombuffer(bytearray(Path(each.weights).read_bytes()), dtype=torch.float32),
            flat(parameters),
        )
        apart = float((held - mine).norm() / mine.norm()) if held.shape == mine.shape else math.inf
        gaps[PARAMETERS] = max(gaps[PARAMETERS], apart if apart == apart else math.inf)
        if apart <= TOLERANCE:
            simulation.assign(parameters, held.split([parameter.numel() for parameter in parameters]))
    part = max(sorted(gaps), key=gaps.__getitem__)
    return part, min(gaps[part], 1e30)


def _gaps(subject: Subject, feed: Feed) -> dict[int, tuple[str, float]]:
    make = functools.partial(_function(subject.function), subject.argument)
    gaps = {}
    for each, synced in (simulation.ddp if subject.sync == "ddp" else simulation.local)(make, feed):
        if each.sketch is not None:
            gaps[each.step] = _widest_gap(each, *synced, subject.sync)
            if gaps[each.step][1] > TOLERANCE:
                break
    return gaps


def _beside_the_job(subject: Subject, feed: Feed) -> dict[int, tuple[str, float]] | None:
    """A gap or an error may come of reading too soon, so the script alone decides those."""
    with contextlib.suppress(Exception):
        gaps = _gaps(subject, feed)
        if all(gap <= TOLERANCE for _, gap in gaps.values()) and feed.script().subject == subject:
            return gaps
    return None


def main() -> None:
    folder, script, answer = map(Path, sys.argv[1:4])
    torch.set_num_threads(1)
    gaps = None
    if sys.argv[4:]:
        gaps = _beside_the_job(msgspec.json.decode(sys.argv[4], type=Subject), Feed(script, folder))
    if gaps is None:
        feed = Feed(script, folder)
        gaps = _gaps(feed.script().subject, feed)
    answer.write_bytes(msgspec.json.encode(gaps))


if __name__ == "__main__":
    main()
