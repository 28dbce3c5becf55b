"""Works out a job's settings and budgets from a run with no faults. Each comes with its reason."""

from __future__ import annotations

import itertools
import math
import os
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trainquake.explore.fit.watching import Watched
from trainquake.history.timeline import Timeline
from trainquake.judge.loss.loss_parity import FLOOR
from trainquake.words import counted, seconds

#: The suites' last fault is at step 17.
_FEWEST_STEPS = 20
#: The suites ask the loss to fall by this share.
_LEARNING = 0.1
_WINDOW = 5


class Setting(NamedTuple):
    value: Any
    why: str = ""


@dataclass
class Fit:
    job: dict[str, Setting] = field(default_factory=dict)
    timeouts: dict[str, Setting] = field(default_factory=dict)
    expect: dict[str, Setting] = field(default_factory=dict)
    #: The fault of the first scenario.
    fault: dict[str, Setting] = field(default_factory=dict)
    #: What was seen, and what the user should change, as sentences.
    seen: str = ""
    warnings: list[str] = field(default_factory=list)


class _Pace(NamedTuple):
    """In seconds."""

    start: float
    slowest_step: float


def fit(watched: Watched) -> Fit:
    run, found = watched.run, Fit()
    ranks, plan = run.records.ranks, run.plan
    start = run.surviving[0].t - max(run.records.host_waits[plan.components[0]][-1][1], 0)
    slowest = max((b.t - a.t for a, b in itertools.pairwise(run.surviving)), default=start)
    found.job = {key: Setting(value) for key, value in watched.job.items()}
    found.job["steps"] = Setting(min(run.last_step, _FEWEST_STEPS) if _ended(run) else _FEWEST_STEPS)
    found.timeouts["start"] = _time(max(60, 5 * start), f"its first step came after {seconds(start)}")
    stall = _FIT_THE_STACK[plan.job.stack](watched, found, _Pace(start, slowest))
    found.seen += f"; it starts in {seconds(start)}, and a step takes {seconds(run.usual_interval)}"
    found.expect["max_recovery"] = _time(max(30, 3 * start + stall), "three starts, and a stall")
    _fit_loss(watched, found)
    for device in {rank.ready.device for rank in ranks if rank.ready} - {plan.profile.device}:
        found.warnings.append(
            f'the ranks ran on {device}; to give each replica GPUs of its own, set device = "{device}"'
        )
    return found


def _ended(run: Timeline) -> bool:
    return run.records.ending is not None and run.records.ending.reason == "job-ended"


def _time(length: float, why: str) -> Setting:
    return Setting(f"{math.ceil(length)}s", why)


def _fit_torchft(watched: Watched, found: Fit, pace: _Pace) -> float:
    run, slowest = watched.run, pace.slowest_step
    joined, theirs = run.records.ranks[0].joined, run.records.service_settings
    size = f"{counted(run.plan.job.replicas, 'replica')} of {counted(joined.ranks, 'rank')}"
    found.seen = f"a torchft job with {run.sync}, on {size}"
    collective = joined.collective_timeout or 60.0
    found.job |= {"sync": Setting(run.sync), "ranks_per_replica": Setting(joined.ranks)}
    if run.plan.job.is_launcher:
        heartbeat, join = theirs.get("heartbeat", 5.0), theirs.get("join", 60.0)
        why = (
            "as the launcher gives its lighthouse"
            if theirs
            else "torchft's default; make it your lighthouse's"
        )
        found.job["min_replicas"] = Setting(int(theirs.get("min_replicas", 1)), why)
        found.timeouts |= {"heartbeat": Setting(f"{heartbeat:g}s", why), "join": Setting(f"{join:g}s", why)}
        if run.plan.job.replicas != 3 and not run.plan.job.takes("replicas"):
            found.warnings.append(
                "most tests need 3 or 4 replicas, and will be skipped; pass {replicas} to the launcher"
            )
    else:
        heartbeat = 1.0 if run.plan.profile.backend == "local" else 5.0
        join = math.ceil(collective + max(1, 2 * slowest))
        found.timeouts["heartbeat"] = _time(heartbeat, "`trainquake tune` finds how tight these two can be")
        found.timeouts["join"] = _time(
            join, f"above the process group's timeout, which is {seconds(collective)}"
        )
    stall = max(10, 1.5 * (heartbeat + join + collective + slowest))
    found.expect["max_stall"] = _time(stall, "half as much again as the three timeouts and a step")
    victim = f"replica:{run.plan.job.replicas - 1}"
    fault = {
        "kind": "kill",
        "target": victim,
        "at_step": min(10, found.job["steps"].value),
        "phase": "before-allreduce",
    }
    found.fault = {key: Setting(value) for key, value in fault.items()}
    if _ended(run) and run.end - run.surviving[0].t < 2 * pace.start:
        found.warnings.append(
            f"the job ends by itself after {counted(run.last_step, 'step')}, before a replica could"
            " restart; let it run longer, since trainquake stops it"
        )
    return stall


def _fit_pytorch(watched: Watched, found: Fit, pace: _Pace) -> float:
    found.seen = f"a PyTorch job of {counted(len(watched.run.records.ranks), 'rank')}, with no torchft"
    stall = max(10, 5 * pace.slowest_step)
    found.expect["max_stall"] = _time(stall, f"its slowest step took {seconds(pace.slowest_step)}")
    _fit_saves(watched, found)
    return stall


#: Each fills in what is particular to its stack, and returns the budget for a stall.
_FIT_THE_STACK = {"torchft": _fit_torchft, "pytorch": _fit_pytorch}


def _fit_saves(watched: Watched, found: Fit) -> None:
    run = watched.run
    saves = [save for rank in run.records.ranks for save in rank.saves if save.step]
    step = min((save.step for save in saves), default=0)
    found.job["steps"] = Setting(min(run.last_step, max(_FEWEST_STEPS, 2 * step + 5)))
    found.fault = {
        "kind": Setting("kill"),
        "target": Setting("rank:0"),
        "at_step": Setting(
            min(step + 2, run.last_step), f"after its first save, at step {step}" * bool(saves)
        ),
    }
    if not saves:
        found.warnings.append(
            f"the job saved nothing in {counted(run.last_step, 'step')}; have it save sooner"
        )
    inside = os.path.realpath(watched.folder)
    for save in [each for each in saves if each.path and not Path(each.path).is_relative_to(inside)][:1]:
        found.warnings.append(
            f"the job saves to {save.path}, so each run would resume from the last;"
            f" have it save under {{run_dir}}"
        )


def _fit_loss(watched: Watched, found: Fit) -> None:
    run, takes_seed = watched.run, watched.run.plan.job.takes("seed")
    losses = [loss for _, loss in sorted(run.curve().loss.items()) if math.isfinite(loss)]
    first, again = (each.surviving[0].loss for each in (run, watched.again))
    tolerance = FLOOR if takes_seed else max(FLOOR, _noise(losses))
    lengths = (found.job["steps"].value * 2**power for power in range(4))
    enough = (
        n
        for n in lengths
        if 2 * _WINDOW <= n <= len(losses) and _drop(losses[:n]) > max(_LEARNING, 2 * tolerance)
    )
    if not losses or first is None or again is None:
        why, fix = "no loss was seen", "call trainquake.record(loss=...) in the trainer, and run init again"
    elif not math.isclose(first, again, rel_tol=1e-3):
        why = "two runs began with different losses"
        fix = "give the trainer a seed, and run init again with it in the command, as in --seed={seed}"
    elif (steps := next(enough, None)) is None:
        why = f"the loss did not clearly fall in {counted(len(losses), 'step')}"
        fix = "remove `skip`, and raise `steps` to where the loss has fallen, in the scenario and the profile"
    else:
        found.job["steps"] = Setting(steps, f"the loss falls by {_drop(losses[:steps]):.0%} in these")
        if not takes_seed:
            why = "from the loss's noise; a command that takes {seed} gets it from the spread of seeds"
            found.expect["loss_tolerance"] = Setting(f"{math.ceil(100 * tolerance)}%", why)
        return
    found.expect["skip"] = Setting(["loss-parity"], why)
    found.warnings.append(f"the loss is not checked, since {why}. To turn loss-parity on, {fix}")


def _drop(losses: list[float]) -> float:
    size = max(_WINDOW, len(losses) // 10)
    first, last = statistics.fmean(losses[:size]), statistics.fmean(losses[-size:])
    return (first - last) / max(abs(first), 1e-12)


def _noise(losses: list[float]) -> float:
    """Three standard deviations of the gap between two windows' means, if their batches differ."""
    changes = [(b - a) / max(abs(a), abs(b), 1e-12) for a, b in itertools.pairwise(losses)]
    return 3 * statistics.stdev(changes) / math.sqrt(_WINDOW) if changes[1:] else 0.0
