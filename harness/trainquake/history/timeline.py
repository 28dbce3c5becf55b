"""Everything derived from one run's history. Checks and reports read this and nothing else."""

from __future__ import annotations

import bisect
import contextlib
import functools
import gc
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainquake.history import store
from trainquake.history.alignment import align
from trainquake.history.crashes import crashes
from trainquake.history.events import HISTORY_FORMAT, Event
from trainquake.history.lineage import Lineage
from trainquake.history.model import InjectionRecord
from trainquake.history.records import Records
from trainquake.history.recoveries import recoveries
from trainquake.history.references import References
from trainquake.history.stalls import stalls, usual_interval
from trainquake.history.store import Baseline, Curve, PluginVerdicts, Replay
from trainquake.scenario.plan import Plan
from trainquake.words import listed, seconds

#: Endings after which the history is complete.
_WHOLE = ("completed", "job-ended")
#: Of its length, for a job that ends by itself.
_NEARLY_ALL = 0.9


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """The garbage collector would walk a large history again and again, and find nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Timeline:
    def __init__(self, plan: Plan, events: Iterable[Event], baseline: Baseline | None = None) -> None:
        self.plan = plan
        self.baseline = baseline
        self.replay: Replay | None = None
        self.references = References()
        #: Of a run of an earlier format, its `result.json`.
        self.stored_result: dict[str, Any] = {}
        self.plugin_verdicts: PluginVerdicts | None = None
        self.test_failure: store.TestFailure | None = None
        self._curve: Curve | None = None
        self.records = records = Records(plan)
        records.add_all(events)
        records.ranks.sort(key=lambda rank: rank.joined.t)
        align(records)
        self.end = records.ending.t if records.ending else records.latest
        self.lineage = Lineage(records, self.end)
        self.surviving = self.lineage.surviving
        self.last_step = self.surviving[-1].step if self.surviving else 0
        self.recoveries = recoveries(records, self.lineage, self.end)
        self.crashes = crashes(records, self.recoveries, self.last_step, self.end)
        self.usual_interval = usual_interval(self.surviving, self.recoveries)
        self.stalls = stalls(records, self.surviving, self.recoveries, self.end)
        #: Reasons why no check of this run can pass.
        self.gaps = list(self._gaps())

    @classmethod
    def read(cls, folder: Path, plan: Plan | None = None, budgets: dict[str, Any] | None = None) -> Timeline:
        plan = (plan or store.read_plan(folder)).expecting(store.read_budgets(folder) | (budgets or {}))
        with without_collections():
            run = cls(plan, store.read_history(folder), store.read_baseline(folder))
        run.replay = store.read_optional(folder / store.REPLAY, Replay)
        run.references = store.read_optional(folder / store.REFERENCES, References) or References()
        if run.is_of_an_earlier_format:
            run.stored_result = store.read_result(folder)
        run.plugin_verdicts = store.read_optional(folder / store.PLUGIN_CHECKS, PluginVerdicts)
        run.test_failure = store.read_optional(folder / store.TEST_FAILURE, store.TestFailure)
        return run

    @property
    def is_of_an_earlier_format(self) -> bool:
        return self.records.started is not None and self.records.started.format < HISTORY_FORMAT

    @property
    def ended_by_itself(self) -> bool:
        return self.records.ending is not None and self.records.ending.reason == "job-ended"

    @property
    def sync(self) -> str:
        return next((rank.ready.sync for rank in self.records.ranks if rank.ready), "ddp")

    @property
    def process_group(self) -> str:
        """The class of the process group between the replicas."""
        return listed(sorted({rank.joined.group for rank in self.records.ranks}))

    @functools.cached_property
    def first_fault(self) -> float:
        """Or else the restart of a job that had finished."""
        causes = [injection.fired for injection in self.records.injections.values()]
        return min(
            (cause.t for cause in (*causes, self.records.restarted_when_finished) if cause), default=math.inf
        )

    def curve(self) -> Curve:
        """The loss along the surviving lineage."""
        if self._curve is None:
            self._curve = curve = Curve(seed=self.plan.seed, loss={})
            curve.inferred = any(
                each.ended.inferred for commit in self.surviving[:1] for each in commit.rounds if each.ended
            )
            for commit in self.surviving:
                curve.by_replica[commit.step] = commit.losses
                if commit.loss is not None:
                    curve.loss[commit.step] = commit.loss
                if commit.held_out is not None:
                    curve.held_out[commit.step] = commit.held_out
                    curve.held_out_by_replica[commit.step] = commit.held_outs
        return self._curve

    def injection_before(self, t: float) -> InjectionRecord | None:
        index = bisect.bisect_right(self.recoveries, t, key=lambda recovery: recovery.injection.start)
        return self.recoveries[index - 1].injection if index else None

    def since_fault(self, t: float) -> str:
        """Such as ", 0.3 s after kill(replica:2)", or nothing if no fault came before `t`."""
        injection = self.injection_before(t)
        return f", {seconds(t - injection.start)} after {injection.label}" if injection else ""

    def was_held_up(self, start: float, end: float) -> str:
        """A rank that waits at a phase, and a restart, both wait for a channel that is down."""
        for drop in self.records.reattached:
            if drop.since < end and drop.t > start:
                return f"the channel to {drop.host} was down for {seconds(drop.t - drop.since)} meanwhile"
        return ""

    def _broke_down(self) -> bool:
        """Whether the job died or hung for good. Such a history is complete too, and fails."""
        expect, ending = self.plan.expect, self.records.ending
        if ending is None or self.plan.job.terms.continuity_check in expect.skip or not self.surviving:
            return False
        if ending.reason in self.plan.job.terms.breakdowns:
            return True
        hung = any(not stall.ended and stall.seconds > expect.max_stall for stall in self.stalls)
        return ending.reason == "stalled" and hung

    def _ended_early(self) -> Iterator[str]:
        """Status 0 is no proof that a job is done. The first of its `steps` and `duration` would end it."""
        job, lasted = self.plan.job, self.end - (self.records.clock or self.surviving[0].t)
        # A trainer that counts attempts loses one to each aborted step.
        attempts = self.last_step + len(self.lineage.aborted_steps) + 2
        if (furthest := max(each.step for each in self.lineage.commits)) > self.last_step:
            yield f"the job had once reached step {furthest:,}, and exited at step {self.last_step:,}"
        short = {}
        if job.steps:
            short[f"at step {self.last_step:,} of {job.steps:,}"] = attempts < _NEARLY_ALL * job.steps
        if job.duration:
            short[f"after {seconds(lasted)} of {seconds(job.duration)}"] = lasted < _NEARLY_ALL * job.duration
        if short and all(short.values()) and not self.plan.length_is_a_limit:
            yield (
                f"the job exited with status 0 {listed(short)}; if that is all its work,"
                " shorten job.steps or job.duration"
            )

    def _gaps(self) -> Iterable[str]:
        records = self.records
        yield from records.gaps
        if records.ending is not None and records.ending.reason not in _WHOLE and not self._broke_down():
            yield records.ending.detail
        elif records.ending is None or not records.closed:
            yield "the history stops short: the run is still going, or its controller was killed"
        elif not self.surviving:
            yield "no step was committed"
        elif records.ending.reason == "job-ended":
            yield from self._ended_early()
        wanted = self.plan.profile.device
        for rank in records.ranks if wanted != "cpu" else ():
            if rank.ready and rank.ready.device != wanted:
                yield f"the profile asks for {wanted}, but replica {rank.replica} ran on {rank.ready.device}"
                break
