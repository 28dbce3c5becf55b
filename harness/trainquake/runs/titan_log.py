"""Reads TorchTitan's log as a baseline."""

from __future__ import annotations

import math
import re
import statistics
from collections import defaultdict
from pathlib import Path

import numpy

from trainquake.errors import BadInput
from trainquake.history.store import Baseline, Curve
from trainquake.report.text import printable
from trainquake.scenario.files import read_text
from trainquake.scenario.plan import Plan

MAX_BYTES = 500_000_000
_STEP = re.compile(r"(?<!validate )\bstep:\s*(\d[\d,]{0,11})\s+loss:\s*(-?\d+\.?\d*|-?nan|-?inf)(?=\s)")
_MESH = re.compile(r"dp_replicate=(\d+), dp_shard=(\d+), cp=(\d+)")
_BATCHES = re.compile(r"local batch size (\d+), global batch size (\d+), gradient accumulation steps (\d+)")
_START = re.compile(r"Training starts at step (\d+)")


def baseline_from(path: Path, plan: Plan) -> Baseline:
    try:
        logged = _losses(printable(read_text(path, MAX_BYTES, ("utf_8", "utf_16", "latin_1"))))
    except BadInput as error:
        raise error.inside(path) from None
    # TorchTitan counts every update, and a step here is one sync.
    every = (plan.job.sync_every or 1) // plan.job.options.get("fragments", 1)
    updates = sorted(logged)
    filled = numpy.interp(range(1, updates[-1] + 1), updates, [logged[update] for update in updates])
    steps = range(math.ceil((updates[0] - 1) / every) + 1, updates[-1] // every + 1)
    loss = {step: float(filled[(step - 1) * every : step * every].mean()) for step in steps}
    source = f"TorchTitan's log {path.name}"
    if len(updates) < updates[-1] - updates[0] + 1:
        source += f", with straight lines between its {len(updates):,} logged steps"
    return Baseline(curves=[Curve(None, loss)], source=source)


def _losses(text: str) -> dict[int, float]:
    """The mean over the ranks and replicas that logged each step."""
    seen = defaultdict(list)
    for match in _STEP.finditer(text):
        step, loss = int(match[1].replace(",", "")), float(match[2])
        if not math.isfinite(loss):
            raise BadInput(f"has a loss of {match[2]} at step {step}, so it cannot serve as a baseline")
        # The stages of a pipeline that have no loss log -1.
        if loss >= 0 and step > 0:
            seen[step].append(loss)
    if len(seen) < 2:
        raise BadInput(
            'is neither a run folder nor a log of TorchTitan\'s, with lines such as "step: 12  loss: 3.27"'
        )
    if len(set(_START.findall(text))) > 1:
        raise BadInput("is of a job that was restarted; give the log of one that had no fault")
    if max(seen) > 10_000_000:
        raise BadInput(f"goes up to step {max(seen):,}, and the limit is 10,000,000")
    if (replicas := _summed_over(text)) > 1:
        # In the first step only one replica takes part.
        seen.pop(1, None)
    return {step: statistics.fmean(losses) / replicas for step, losses in seen.items()}


def _summed_over(text: str) -> int:
    """Under torchft's DDP with several ranks a replica, TorchTitan 0.3.0 logs the sum of the replicas'
    losses.
    """
    if (
        not re.search("torchtitan_ft_|torchft checkpoint|torchft/llama3", text)
        or "using fragment function" in text
    ):
        return 1
    mesh, batches = _MESH.search(text), _BATCHES.search(text)
    if not (mesh and batches):
        raise BadInput(
            "is of a torchft job, and lacks its first lines, which say how many losses each one sums"
        )
    (copies, shards, pieces), (local, whole, accumulated) = (
        map(int, mesh.groups()),
        map(int, batches.groups()),
    )
    return (
        max(1, whole // max(1, local * accumulated * copies * shards)) if copies * shards * pieces > 1 else 1
    )
