"""Where a run's wall clock went, and what the same costs would come to on another cluster."""

from __future__ import annotations

import bisect
import itertools
import statistics

import msgspec

from trainquake.history.events import CheckpointWritten, Saved
from trainquake.history.stalls import Spans
from trainquake.history.timeline import Timeline

CAUSES = (
    "start-up",
    "checkpoint writes",
    "redone steps",
    "refused steps",
    "healing",
    "waiting for hosts",
    "idling",
    "absent replicas",
    "stopping",
)
#: What grows with the number of failures, and holds up the whole job.
_STALLS = ("redone steps", "refused steps", "healing", "waiting for hosts", "idling")
#: Meta's measured rate (arXiv 2410.21680).
FAILURES_PER_NODE_DAY = 6.5e-3
GPUS_PER_NODE = 8


class Goodput(msgspec.Struct, kw_only=True):
    commits: int
    attempts: int
    step_efficiency: float
    participation: float
    training_efficiency: float
    #: `productive` over the wall clock, less start-up and stopping.
    share: float
    #: Seconds of the whole job. With `lost` they add up to the wall clock.
    productive: float
    lost: dict[str, float]

    @property
    def useful_steps(self) -> float:
        """A step that half of the replicas contributed to counts as half."""
        return self.commits * self.participation

    @property
    def step_seconds(self) -> float | None:
        """The productive time of one step. A slower step raises `share`, so the two are shown together."""
        return self.productive / self.useful_steps if self.useful_steps else None

    @property
    def lost_in_training(self) -> float:
        """Seconds. The wait for hosts is the cluster's doing, and is left out."""
        left_out = ("start-up", "stopping", "waiting for hosts")
        return sum(time for cause, time in self.lost.items() if cause not in left_out)


class Projection(msgspec.Struct):
    mttf: float
    #: Seconds of the whole job.
    lost_per_failure: float
    share: float


def efficiencies(
    commits: int, attempts: int, participants: float, replicas: int
) -> tuple[float, float, float]:
    """Step efficiency, participation and training efficiency, as torchft's authors define them."""
    step, participation = commits / attempts if attempts else 0.0, participants / replicas
    return step, participation, step * participation


def share_at_pace(steps: float, best_step: float, step: float, lost: float) -> float:
    """Goodput, if a step is worth only `best_step` seconds. It falls as `step` or the `lost` time grows."""
    return steps * best_step / (steps * step + lost)


def mttf(gpus: int, per_node_day: float = FAILURES_PER_NODE_DAY) -> float:
    return 86400 / (gpus / GPUS_PER_NODE * per_node_day)


def goodput(run: Timeline) -> Goodput:
    commits, replicas = run.surviving, run.plan.job.replicas
    attempts = len(run.lineage.commits) + len(run.lineage.aborted)
    mean = statistics.fmean(len(commit.contributors) for commit in commits) if commits else 0.0
    step, participation, training = efficiencies(len(commits), attempts, mean, replicas)
    spent = _account(run)
    productive = spent.pop("productive", 0.0)
    training_time = run.end - spent["start-up"] - spent["stopping"]
    return Goodput(
        commits=len(commits),
        attempts=attempts,
        step_efficiency=step,
        participation=participation,
        training_efficiency=training,
        share=productive / training_time if training_time > 1e-6 else 0.0,
        productive=productive,
        lost={cause: float(spent[cause]) for cause in CAUSES},
    )


def project(run: Timeline, measured: Goodput, replicas: int, between_failures: float) -> Projection:
    """Each failure costs what one did here. A stall holds up everyone; an absence is one replica of more."""
    lost, faults = measured.lost, len(run.recoveries)
    absence = lost["absent replicas"] * run.plan.job.replicas / replicas
    each = (sum(lost[cause] for cause in _STALLS) + absence) / faults
    working = measured.productive + lost["absent replicas"] + lost["redone steps"]
    between_writes = working / (working + lost["checkpoint writes"])
    # Failures come only while the job runs, so each cycle is the time to one, and then its cost.
    return Projection(between_failures, each, between_writes * between_failures / (between_failures + each))


def _account(run: Timeline) -> dict[str, float]:
    """Each interval between two commits is shared out whole, so the parts add up."""
    commits, records, usual = run.lineage.commits, run.records, run.usual_interval
    if not commits:
        return dict.fromkeys(CAUSES, 0.0) | {"start-up": run.end}
    disrupted = Spans((recovery.injection.start, recovery.until) for recovery in run.recoveries)
    saves = (each for rank in records.ranks for each in rank.saves if each.file)
    writes: list[CheckpointWritten | Saved] = [*records.checkpoints, *saves]
    spent_on = {
        "checkpoint writes": Spans((each.t - each.seconds, each.t) for each in writes),
        "healing": Spans((each.started.t, each.healed.t) for each in run.lineage.heals if each.healed),
        "waiting for hosts": Spans(wait for waits in records.host_waits.values() for wait in waits),
    }
    total: dict[str, float] = dict.fromkeys(("productive", *CAUSES), 0.0)
    began = total["start-up"] = max(0.0, commits[0].t - usual)
    aborted_at = [t for t, _ in run.lineage.aborted]
    times = itertools.pairwise([began, *(commit.t for commit in commits), run.end])
    for (start, end), commit in zip(times, [*commits, None], strict=True):
        left = max(0.0, end - start)
        total["checkpoint writes"] += (
            writing := min(left, spent_on["checkpoint writes"].overlap(start, end))
        )
        left -= writing
        aborted = bisect.bisect_right(aborted_at, end) - bisect.bisect_right(aborted_at, start)
        undisturbed = not (aborted or disrupted.overlap(start, end))
        if commit is not None:
            # With no fault about, a slow step is the job's own pace. A long pause is not.
            work = min(left, 3 * usual if undisturbed else usual) if usual else left
            share = len(commit.contributors) / run.plan.job.replicas
            total["productive" if commit.survived else "redone steps"] += work * share
            total["absent replicas" if commit.survived else "redone steps"] += work * (1 - share)
            left -= work
        elif (
            undisturbed and records.ending is not None and records.ending.reason in ("completed", "job-ended")
        ):
            total["stopping"], left = left, 0.0
        bounds = {
            "refused steps": aborted * usual,
            **{
                cause: spent_on[cause].overlap(start, end)
                for cause in ("healing", "waiting for hosts")
                if left
            },
        }
        for cause, most in bounds.items():
            total[cause] += min(left, most)
            left -= min(left, most)
        total["idling"] += left
    return total


def label_of(cause: str) -> str:
    """What reports call a key of `Goodput.lost`."""
    return "aborted steps" if cause == "refused steps" else cause
