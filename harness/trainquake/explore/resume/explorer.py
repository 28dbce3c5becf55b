"""Learns how a job saves, and then makes each try for as long as the budget lasts."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from trainquake.backends.interposer import storage_interposer, why_not_built
from trainquake.backends.warm_commands import WarmCommands
from trainquake.controller.ending import OUT_OF_TIME
from trainquake.controller.loop import Setup
from trainquake.controller.orchestrators.trackers import MANY_STARTS
from trainquake.controller.secrets import Redactor
from trainquake.errors import BadInput, Unsupported
from trainquake.explore.resume import tries
from trainquake.explore.resume.crash_states import CrashState, Recording
from trainquake.explore.resume.findings import Findings, anomalies_of
from trainquake.explore.resume.runner import Runner, keep
from trainquake.explore.resume.survey import Survey
from trainquake.explore.resume.tries import Try
from trainquake.explore.resume.verdict import conclude
from trainquake.history import events as ev
from trainquake.history.outcomes import outcome_of
from trainquake.host.guard import OLDER_FILE
from trainquake.host.protocol import SAVED_OUTSIDE
from trainquake.host.storage.snapshots import DATA_LOSS, KILL, POWER_LOSS
from trainquake.host.system.permissions import remove_tree
from trainquake.judge.outcome.departures import repeatability
from trainquake.judge.progress.lost_work import NOTHING_SAVED
from trainquake.report import resume as report
from trainquake.report.resume import ResumeResult, TryResult, TryVerdict
from trainquake.runs.run import Run
from trainquake.scenario.plan import Plan
from trainquake.words import counted, listed, seconds

DEFAULT_BUDGET = "30m"
#: A job that has not ended by itself is stopped after this share of the budget.
_FIRST_RUNS_SHARE = 0.2
_NO_TIME = "the budget was spent"
_NO_FAULT = Try("without a fault", ())


class _CannotBeTried(Exception):
    pass


@dataclasses.dataclass
class _Batch:
    """Operations of one rank that are recorded in one run."""

    rank: int
    operations: list[ev.FileOperation]
    #: None if there was no time for that run.
    recording: Recording | None


class Explorer:
    def __init__(
        self,
        command: list[str],
        cwd: Path,
        strict: bool,
        budget: float,
        say: Callable[[str], None],
        label: str = "",
    ) -> None:
        """Raises `BadInput` if the command cannot be run."""
        self._began = time.monotonic()
        if not command:
            raise BadInput(
                "is missing; write: trainquake resume -- python train.py --out '{run_dir}/ck'", "COMMAND"
            )
        if reason := why_not_built(storage_interposer):
            raise Unsupported(f"the job's file operations have to be seen, but {reason}")
        self.was_interrupted = False
        #: The try that each state of the folder has had.
        self._tried: dict[object, TryResult] = {}
        #: By their names.
        self._failed_kills: dict[str, TryResult] = {}
        self._runner, self._budget, self._say = Runner(command, cwd, label), budget, say
        # The budget ends that run before either of these does.
        limits = {"start": budget + 600, "run": budget + 3600}
        try:
            self._first_plan = self._runner.plan(
                _NO_FAULT, duration=max(10.0, _FIRST_RUNS_SHARE * budget), timeouts=limits
            )
        except BadInput as error:
            raise BadInput(
                problems=[(key.replace("job.command", "COMMAND"), text) for key, text in error.problems]
            ) from None
        shown = Redactor.of(self._first_plan).plan(self._first_plan.model_dump(mode="json"))["job"]["command"]
        self._result = ResumeResult(verdict="inconclusive", summary="", command=shown, strict=strict)

    def explore(self, folder: Path) -> ResumeResult:
        """Raises `BadInput` unless the job saves under `{run_dir}`. After Ctrl-C it reports what it has."""
        self._folder, result = folder, self._result
        self._findings, obstacle = Findings(self._runner, folder, result.strict), ""
        try:
            with contextlib.closing(WarmCommands()) as warm:
                survey = self._learn(warm)
                self._runner.warm = warm.start()
                self._try_everything(survey)
        except _CannotBeTried as error:
            obstacle = str(error)
        except KeyboardInterrupt:
            obstacle, self.was_interrupted = "it was interrupted", True
        finally:
            remove_tree(folder / "snapshots")
        result.findings, result.seconds = list(self._findings), time.monotonic() - self._began
        conclude(result, obstacle, self._budget)
        report.write(folder, result)
        return result

    def _learn(self, warm: WarmCommands) -> Survey:
        self._say(MANY_STARTS)
        self._tell("running the job without a fault")
        runner, setup = self._runner, Setup(env=warm.learning, is_confined=True)
        run = self._run(self._first_plan, setup)
        # Names that differ in each try, as temporary ones do, would fill the list.
        self._result.outside = run.result.outside
        keep(run)
        if _ran_out_of_time(run):
            self._result.log_tail = run.result.log_tail
            self._result.not_reached.append("every try, since the run without a fault took the whole budget")
            made = f"had made {counted(run.steps, 'step')}" if run.steps else "had made no step"
            fix = "give a longer --budget" if run.steps else "give a longer --budget, if it does train"
            raise _CannotBeTried(
                f"the job {made} when the budget of {seconds(self._budget)} was spent; {fix}"
            )
        if (ending := run.timeline.records.ending) and ending.code in (SAVED_OUTSIDE, OLDER_FILE):
            raise BadInput(ending.detail)
        self._require_a_clean_run(run)
        survey = Survey(run.timeline)
        if not survey.saves and survey.ends_by_itself:
            raise BadInput(
                f"the job made {counted(run.steps, 'step')}, and saved no checkpoint under {{run_dir}};"
                " have it save there, as in --checkpoints '{run_dir}/ck', and before its last step"
                + "".join(f"; {line}" for line in self._result.outside.lines(are_removed=True))
            )
        if not survey.checkpoints:
            fix = "have it save more often" if survey.ends_by_itself else "give a longer --budget"
            raise _CannotBeTried(
                f"the job saved no checkpoint before its last step, {run.steps}; {fix}."
                " A file that it appends to counts as a log"
            )
        for sentence in survey.sentences():
            self._learnt(sentence)
        patience = round(30 + 5 * survey.longest_pause)
        # What a crash has left may harm it only then.
        self._runs_to_the_end = survey.loads_later
        runner.references.take_twin(run.timeline)
        runner.length = None if survey.ends_by_itself else survey.last_step, survey.last_step
        runner.job["timeouts"] = {"start": patience, "run": round(10 * (patience + run.timeline.end))}
        runner.expect["max_recovery"] = patience
        return survey

    def _require_a_clean_run(self, run: Run) -> None:
        timeline = run.timeline
        if (
            timeline.gaps
            or timeline.crashes
            or (timeline.records.ending and timeline.records.ending.reason == "stalled")
        ):
            self._result.log_tail = run.result.log_tail
            raise _CannotBeTried(f"without any fault, {run.summary}")
        if run.verdict == "fail":
            self._note(_NO_FAULT, run, 0.0)
            raise _CannotBeTried("the job fails without any fault")

    def _try_everything(self, survey: Survey) -> None:
        saves, more = survey.kinds_of_save()
        ranks = list(dict.fromkeys(survey.writers[:1] + survey.writers[-1:]))
        left_out = self._result.not_reached
        left_out += [f"the saves at step {listed(more)}, which differ from those tried"] * bool(more)
        left_out += [f"crashes of rank {listed(survey.writers[1:-1])} alone"] * bool(survey.writers[2:])
        left_out += ["an epoch's boundary, since no sample was seen to come again"] * (not survey.epoch)
        batches = {rank: survey.batches(saves, rank) for rank in ranks}
        starts = list(survey.checkpoints_to_resume().values())
        first = self._record(survey, ranks[0], batches[ranks[0]][0], starts)
        for attempt in tries.kills(survey):
            self._try(attempt)
        self._try_crash_points(first, KILL)
        for rank in ranks[1:]:
            self._try_crash_points(self._record(survey, rank, batches[rank][0], []), KILL)
        for attempt in tries.storage_faults(survey):
            self._try(attempt)
        self._try_power_losses(first)
        # The rest of a long save comes last, since it has more of the same.
        for rank in ranks:
            for operations in batches[rank][1:]:
                batch = self._record(survey, rank, operations, [])
                self._try_crash_points(batch, KILL)
                self._try_power_losses(batch)

    def _try_power_losses(self, batch: _Batch) -> None:
        if batch.rank == 0:
            self._try_crash_points(batch, POWER_LOSS)
            self._try_crash_points(batch, DATA_LOSS)

    def _record(
        self, survey: Survey, rank: int, operations: list[ev.FileOperation], starts: list[int]
    ) -> _Batch:
        """The first of these also shows whether the job is deterministic, and whether it can start warm."""
        batch, saves = _Batch(rank, operations, None), sorted({operation.step for operation in operations})
        if self._is_late or not saves:
            return batch
        self._tell(f"recording the saves at step {listed(saves)}, as rank {rank} makes them")
        runner, result, snapshots = self._runner, self._result, self._folder / "snapshots" / str(rank)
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
        # Recording may take far longer than the job itself.
        limits = runner.job["timeouts"] | {"run": self._first_plan.timeout("run")}
        plan = runner.plan(dataclasses.replace(_NO_FAULT, until=until + 1), timeouts=limits)

        def record(is_cold: bool) -> tuple[Run, tuple[bool, bool]]:
            remove_tree(snapshots)
            run = self._run(plan, Setup(recording=recording), is_cold=is_cold)
            assert runner.references.twin is not None
            return run, repeatability(outcome_of(run.timeline), outcome_of(runner.references.twin))

        run, same = record(is_cold=False)
        is_first = result.deterministic is None
        if is_first and runner.warm and not _ran_out_of_time(run) and not (run.verdict == "pass" and same[0]):
            was_sound, (run, same) = run.verdict == "pass", record(is_cold=True)
            runner.warm = runner.warm if was_sound and not same[0] else {}
        if _ran_out_of_time(run):
            remove_tree(run.folder)
            return batch
        if is_first:
            result.deterministic = same[0]
            self._learnt(
                "It is deterministic, so each step after a resume has to give the same bits."
                if same[0]
                else "It does not repeat its bits, as on a GPU or when it is seeded from the clock. So what"
                " it loads is compared with what it saved"
                + (", and its batches with the first run's." if same[1] else ".")
            )
        self._require_a_clean_run(run)
        batch.recording = Recording(run.folder, snapshots, rank)
        remove_tree(run.folder)
        return batch

    def _try_crash_points(self, batch: _Batch, kind: str) -> None:
        """Each distinct state once. Those between two saves come first: they show what any crash would."""
        recording = batch.recording
        states = sorted(
            recording.states(kind) if recording else (), key=lambda state: state.operation.number > 1
        )
        for state in states:
            kill = tries.name_of_crash_point(KILL, state.operation)
            # Where a mere kill breaks the job, a power loss would only get the blame for that.
            same = self._tried.get(state.key) or self._failed_kills.get(kill)
            if same:
                result = self._repeat(same, state.attempt.name)
            else:
                result = self._tried[state.key] = self._try(state.attempt, state)
            if kind == KILL and result.verdict == "fail":
                self._failed_kills[kill] = result
        seen = {state.operation.step for state in states}
        verdict: TryVerdict = "inconclusive" if recording else "not reached"
        why = "that save was not seen again" if recording else _NO_TIME
        self._result.tries += (
            TryResult(name=tries.name_of_crash_point(kind, operation), verdict=verdict, summary=why)
            for operation in batch.operations
            if operation.step not in seen
        )

    def _repeat(self, same: TryResult, name: str) -> TryResult:
        """A try that is not made, since that one stands for it."""
        result = TryResult(
            name=name, verdict=same.verdict, summary=same.summary, is_built=True, proof=same.proof
        )
        result.same_as = same.same_as or same.name
        self._result.tries.append(result)
        for finding in self._findings:
            if same.name in finding.tries:
                finding.tries.append(name)
        return result

    def _try(self, attempt: Try, state: CrashState | None = None) -> TryResult:
        result, began = (
            TryResult(name=attempt.name, verdict="not reached", summary=_NO_TIME),
            time.monotonic(),
        )
        self._result.tries.append(result)
        if self._is_late:
            return result
        # A save in the background may have been recorded after later steps.
        steps = (each.step for each in (state.history() if state else ()) if isinstance(each, ev.StepEnded))
        if self._runs_to_the_end:
            attempt = dataclasses.replace(attempt, until=None)
        elif attempt.until:
            attempt = dataclasses.replace(attempt, until=max(attempt.until, max(steps, default=0) + 1))
        run = self._run(self._runner.plan(attempt), Setup(), state, attempt.is_cold)
        # The budget may also have ended one of its reference runs.
        if _ran_out_of_time(run) or (self._is_late and run.verdict == "inconclusive"):
            remove_tree(run.folder)
            return result
        judged = self._note(attempt, run, time.monotonic() - began)
        result.verdict, result.summary, result.seconds = judged.verdict, judged.summary, judged.seconds
        result.is_built, result.proof = state is not None, judged.proof
        self._tell(
            f"{result.verdict:<7}  {attempt.name}"
            + f": {result.summary}" * (result.verdict == "inconclusive")
        )
        return result

    def _run(self, plan: Plan, setup: Setup, state: CrashState | None = None, is_cold: bool = False) -> Run:
        setup.deadline = self._began + self._budget
        return self._runner.run(plan, self._folder, setup, state, is_cold)

    def _note(self, attempt: Try, run: Run, took: float) -> TryResult:
        result, is_kept = TryResult(name=attempt.name, verdict="pass", seconds=took), False
        is_broken = attempt.weak_kind or (len(attempt.faults) == 1 and attempt.faults[0].phase == "saving")
        for shown in anomalies_of(run, is_broken=bool(is_broken)):
            finding, is_new = self._findings.add(attempt, run, shown)
            is_kept |= is_new
            if shown.is_failure and result.verdict == "pass":
                result.verdict, result.summary = finding.severity, shown.summary
        if result.verdict == "pass":
            doubt = next(self._doubts(attempt, run), "")
            resumed = (
                run.checks["resume-parity"]
                if run.checks["resume-parity"].verdict == "pass"
                else run.checks["lost-work"]
            )
            result.verdict, result.summary = "inconclusive" if doubt else "pass", doubt or resumed.summary
            if doubt:
                result.summary, is_kept = f"{doubt} (see {run.folder.relative_to(self._folder)})", True
        if run.checks["resume-parity"].verdict == "pass":
            result.proof = run.proof
        if is_kept:
            keep(run)
        else:
            remove_tree(run.folder)
        return result

    def _doubts(self, attempt: Try, run: Run) -> Iterator[str]:
        timeline, last_step = run.timeline, self._runner.length[1]
        yield from timeline.gaps
        for name, check in run.checks.items():
            # A try may crash the very first save, and so leave nothing to resume from or to compare.
            is_a_fresh_start = check.cause == NOTHING_SAVED or (
                name == "proof" and run.checks["resume-parity"].verdict == "skipped"
            )
            if check.verdict == "inconclusive" and not is_a_fresh_start:
                yield check.summary
        landed = max((each.start for each in timeline.records.injections.values()), default=0.0)
        if timeline.last_step < last_step and not any(each.t > landed for each in timeline.lineage.commits):
            yield f"the job made no step after the fault, at step {timeline.last_step} of {last_step}"

    @property
    def _is_late(self) -> bool:
        return time.monotonic() - self._began > self._budget

    def _learnt(self, sentence: str) -> None:
        self._result.learnt.append(sentence)
        self._tell(sentence)

    def _tell(self, line: str) -> None:
        self._say(f"{time.monotonic() - self._began:7.1f} s  {line}")


def _ran_out_of_time(run: Run) -> bool:
    ending = run.timeline.records.ending
    return ending is not None and ending.code == OUT_OF_TIME
