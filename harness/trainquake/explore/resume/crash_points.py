"""Tries a crash at each operation of a save: for real, or from a recording of what it would leave."""

from __future__ import annotations

import dataclasses

from trainquake.controller.loop import Setup
from trainquake.explore.resume import tries
from trainquake.explore.resume.crash_states import Recording
from trainquake.explore.resume.survey import Survey
from trainquake.explore.resume.trials import NO_FAULT, NO_TIME, ResumeTrials
from trainquake.history.events import FileOperation
from trainquake.host.storage.snapshots import KILL
from trainquake.host.system.permissions import remove_tree
from trainquake.report.resume import TryResult, TryVerdict
from trainquake.scenario.plan import Plan
from trainquake.words import listed

SNAPSHOTS = "snapshots"


@dataclasses.dataclass
class Batch:
    """Some operations of one rank, which are tried together."""

    rank: int
    operations: list[FileOperation]
    #: None if there was no time for that run, or if the crashes are real.
    recording: Recording | None = None


class RealCrashes:
    """They work on any storage and any host, and each takes two starts of the job."""

    def __init__(self, trials: ResumeTrials, survey: Survey, longest_run: float) -> None:
        self._trials, self._survey, self._longest_run = trials, survey, longest_run
        #: By their names.
        self._failed_kills: dict[str, TryResult] = {}

    def batch(self, rank: int, operations: list[FileOperation], starts: list[int]) -> Batch:
        """It also has the first operation of each of the saves in `starts`."""
        trials, survey = self._trials, self._survey
        if trials.result.deterministic is None and not trials.is_late:
            trials.tell("running the job again without a fault")
            if run := trials.run_again_without_a_fault(
                self._plan_until(survey.after(survey.usual_save)), Setup
            ):
                remove_tree(run.folder)
        firsts = [first for step in starts for first in survey.operations[step][rank][:1]]
        return Batch(rank, [*(first for first in firsts if first not in operations), *operations])

    def try_each(self, batch: Batch, kind: str) -> None:
        for operation in sorted(batch.operations, key=lambda operation: operation.number > 1):
            attempt = tries.real_crash(kind, operation)
            if same := self._failed_kill_at(operation):
                self._trials.stand_in(same, attempt.name)
            else:
                self._note(kind, operation, self._trials.make(attempt))

    def _failed_kill_at(self, operation: FileOperation) -> TryResult | None:
        """Where a mere kill breaks the job, a power loss would only get the blame for that."""
        return self._failed_kills.get(tries.name_of_crash_point(KILL, operation))

    def _note(self, kind: str, operation: FileOperation, result: TryResult) -> None:
        if kind == KILL and result.verdict == "fail":
            self._failed_kills[tries.name_of_crash_point(KILL, operation)] = result

    def _plan_until(self, step: int) -> Plan:
        # Recording may take far longer than the job itself.
        limits = self._trials.runner.job["timeouts"] | {"run": self._longest_run}
        return self._trials.runner.plan(dataclasses.replace(NO_FAULT, until=step), timeouts=limits)


class BuiltCrashes(RealCrashes):
    """For a folder of this machine. One run records a batch, and each try starts the job on one state."""

    def __init__(self, trials: ResumeTrials, survey: Survey, longest_run: float) -> None:
        super().__init__(trials, survey, longest_run)
        #: The try that each state of the folder has had.
        self._tried: dict[object, TryResult] = {}

    def batch(self, rank: int, operations: list[FileOperation], starts: list[int]) -> Batch:
        trials, survey = self._trials, self._survey
        batch, saves = Batch(rank, operations), sorted({operation.step for operation in operations})
        if trials.is_late or not saves:
            return batch
        trials.tell(f"recording the saves at step {listed(saves)}, as rank {rank} makes them")
        snapshots = trials.folder / SNAPSHOTS / str(rank)
        every = {(step, operation.number) for step in saves for operation in survey.operations[step][rank]}
        others = sorted(map(list, every - {(operation.step, operation.number) for operation in operations}))
        recording = {"snapshots": str(snapshots), "recorded_rank": rank, "recorded_saves": saves}
        recording |= {"recorded_starts": starts, "not_recorded": others}
        recording |= {"waits_for_other_ranks": survey.world > 1}
        # A save in the background goes on until the next has begun.
        last = max(saves + starts)
        in_background = any(each.background for each in survey.all_of(last))
        until = (
            next((step for step in survey.saves if step > last), survey.last_step) if in_background else last
        )

        def setup() -> Setup:
            remove_tree(snapshots)
            return Setup(recording=recording)

        if run := trials.run_again_without_a_fault(self._plan_until(until + 1), setup):
            batch.recording = Recording(run.folder, snapshots, rank)
            remove_tree(run.folder)
        return batch

    def try_each(self, batch: Batch, kind: str) -> None:
        """Each distinct state once. Those between two saves come first: they show what any crash would."""
        recording = batch.recording
        states = sorted(
            recording.states(kind) if recording else (), key=lambda state: state.operation.number > 1
        )
        for state in states:
            if same := self._tried.get(state.key) or self._failed_kill_at(state.operation):
                result = self._trials.stand_in(same, state.attempt.name)
            else:
                result = self._tried[state.key] = self._trials.make(state.attempt, state)
            self._note(kind, state.operation, result)
        seen = {state.operation.step for state in states}
        verdict: TryVerdict = "inconclusive" if recording else "not reached"
        why = "that save was not seen again" if recording else NO_TIME
        self._trials.result.tries += (
            TryResult(name=tries.name_of_crash_point(kind, operation), verdict=verdict, summary=why)
            for operation in batch.operations
            if operation.step not in seen
        )
