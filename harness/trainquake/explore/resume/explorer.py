"""Learns how a job saves, and then makes each try for as long as the budget lasts."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainquake.backends.allocation import allocate
from trainquake.backends.interposer import storage_interposer, why_not_built
from trainquake.backends.warm_commands import WarmCommands
from trainquake.controller.loop import Setup
from trainquake.controller.orchestrators.trackers import MANY_STARTS
from trainquake.controller.secrets import Redactor
from trainquake.errors import BackendError, BadInput, Unsupported
from trainquake.explore.resume import tries
from trainquake.explore.resume.crash_points import SNAPSHOTS, Batch, BuiltCrashes, RealCrashes
from trainquake.explore.resume.options import ResumeOptions, in_terms_of_options
from trainquake.explore.resume.runner import Runner, keep
from trainquake.explore.resume.survey import Survey
from trainquake.explore.resume.trials import NO_FAULT, CannotBeTried, ResumeTrials, ran_out_of_time
from trainquake.explore.resume.tries import Try
from trainquake.explore.resume.verdict import conclude
from trainquake.history import store
from trainquake.host.guard import OLDER_FILE
from trainquake.host.protocol import OTHER_SERVER, SAVED_OUTSIDE
from trainquake.host.storage.snapshots import DATA_LOSS, KILL, POWER_LOSS
from trainquake.host.system.permissions import remove_tree
from trainquake.report import resume as report
from trainquake.report.resume import ResumeResult
from trainquake.scenario.models import Job
from trainquake.words import counted, listed, seconds

#: Without `--steps`, a job that has not ended by itself is stopped after this share of the budget.
_FIRST_RUNS_SHARE = 0.2
_MARKER = "is-this-folder-shared"


class Explorer:
    def __init__(
        self, command: list[str], cwd: Path, options: ResumeOptions, say: Callable[[str], None]
    ) -> None:
        """Raises `BadInput` if the command cannot be run."""
        self._made = time.monotonic()
        if not command:
            raise BadInput(
                "is missing; write: trainquake resume -- python train.py --out '{run_dir}/ck'", "COMMAND"
            )
        if reason := why_not_built(storage_interposer):
            raise Unsupported(f"the job's file operations have to be seen, but {reason}")
        self.was_interrupted = False
        self._options, self._say, budget = options, say, options.budget
        self._runner = runner = Runner(command, cwd, options.label, options.profile)
        length: dict[str, Any] = {"duration": max(10.0, _FIRST_RUNS_SHARE * budget)}
        try:
            given = Job(**{key: getattr(options, key) for key in ("restart_args", "ranks", "steps")})
            self._ranks = given.ranks
            runner.job |= {"restart_args": given.restart_args} if given.restart_args else {}
            runner.job |= {"ranks": given.ranks[:1]} if given.ranks else {}
            length = {"steps": given.steps} if given.steps else length
            #: It needs the most that any try does, for as long as they all take.
            self._widest_plan = runner.plan(NO_FAULT, ranks=given.ranks, timeouts={"run": budget})
            # The budget ends that run before either of these does.
            limits = {"start": budget + 600, "run": budget + 3600}
            self._first_plan = runner.plan(NO_FAULT, timeouts=limits, **length)
        except BadInput as error:
            raise in_terms_of_options(error) from None
        shown = Redactor.of(self._first_plan).plan(self._first_plan.model_dump(mode="json"))["job"]["command"]
        self._result = ResumeResult(
            verdict="inconclusive", summary="", command=shown, strict=options.strict, quick=options.quick
        )

    def explore(self, folder: Path) -> ResumeResult:
        """Raises `BadInput` unless the job saves under `{run_dir}` or in `{bucket}`.

        After Ctrl-C it reports what it has.
        """
        result, obstacle = self._result, ""
        self._trials = trials = ResumeTrials(self._runner, folder, result, self._options.budget, self._say)
        trials.began = self._made
        try:
            with contextlib.ExitStack() as held:
                self._say(MANY_STARTS)
                if self._first_plan.profile.backend == "local":
                    warm = held.enter_context(contextlib.closing(WarmCommands()))
                    survey = self._learn(warm.learning)
                    self._runner.warm = warm.start()
                else:
                    self._take_hosts(held)
                    survey = self._learn({})
                self._try_everything(survey)
        except (CannotBeTried, BackendError) as error:
            obstacle = str(error)
        except KeyboardInterrupt:
            obstacle, self.was_interrupted = "it was interrupted", True
        finally:
            remove_tree(folder / SNAPSHOTS)
            remove_tree(folder / store.JOB)
        result.findings, result.seconds = list(trials.findings), time.monotonic() - self._made
        conclude(result, obstacle, self._options.budget)
        report.write(folder, result)
        return result

    def _take_hosts(self, held: contextlib.ExitStack) -> None:
        trials, run_dir = self._trials, self._trials.folder / store.JOB
        run_dir.mkdir()
        trials.tell(f"asking {self._first_plan.profile.backend} for the hosts of all the tries")
        allocation = held.enter_context(allocate(self._widest_plan, trials.folder, trials.tell))
        (run_dir / _MARKER).touch()
        views = allocation.views_of(run_dir)
        (run_dir / _MARKER).unlink()
        if (apart := [host for host, names in views.items() if not names]) and self._first_plan.job.takes(
            "run_dir"
        ):
            raise BadInput(
                f"{listed(apart)} cannot see {run_dir}, which is {{run_dir}}; put it on a file system that"
                " the hosts share with this machine, or have the job save to s3://{bucket}/ck",
                "--out",
            )
        # The wait for the hosts is the profile's to bound.
        self._runner.allocation, trials.began = allocation, time.monotonic()

    def _learn(self, variables: dict[str, str]) -> Survey:
        runner, trials, has_a_bucket = self._runner, self._trials, self._first_plan.job.takes("bucket")
        trials.tell("running the job without a fault")
        # On its way to a bucket, a checkpoint may be anywhere.
        run = trials.run(self._first_plan, Setup(env=variables, is_confined=not has_a_bucket))
        # Names that differ in each try, as temporary ones do, would fill the list.
        self._result.outside = run.result.outside
        keep(run)
        if ran_out_of_time(run):
            self._result.log_tail = run.result.log_tail
            self._result.not_reached.append("every try, since the run without a fault took the whole budget")
            made = f"had made {counted(run.steps, 'step')}" if run.steps else "had made no step"
            fix = (
                "give a longer --budget, or --steps"
                if run.steps
                else "give a longer --budget, if it does train"
            )
            raise CannotBeTried(
                f"the job {made} when the budget of {seconds(self._options.budget)} was spent; {fix}"
            )
        if (ending := run.timeline.records.ending) and ending.code in (
            SAVED_OUTSIDE,
            OTHER_SERVER,
            OLDER_FILE,
        ):
            raise BadInput(ending.detail)
        trials.require_a_clean_run(run)
        survey = Survey(run.timeline)
        if not survey.saves and survey.ends_by_itself:
            where = "in {bucket}" if has_a_bucket else "under {run_dir}"
            raise BadInput(
                f"the job made {counted(run.steps, 'step')}, and saved no checkpoint {where};"
                " have it save there, as in --checkpoints '{run_dir}/ck', and before its last step"
                + "".join(f"; {line}" for line in self._result.outside.lines(are_removed=True))
            )
        if not survey.checkpoints:
            longer = "raise --steps" if self._options.steps else "give a longer --budget"
            fix = "have it save more often" if survey.ends_by_itself else longer
            raise CannotBeTried(
                f"the job saved no checkpoint before its last step, {survey.last_step}; {fix}."
                " A file that it appends to counts as a log"
            )
        for sentence in survey.sentences():
            trials.learnt(sentence)
        patience = round(30 + 5 * survey.longest_pause)
        # What a crash has left may harm it only then.
        trials.runs_to_the_end = survey.loads_later
        runner.references.take_twin(run.timeline)
        runner.length = None if survey.ends_by_itself else survey.last_step, survey.last_step
        runner.job["timeouts"] = {"start": patience, "run": round(10 * (patience + run.timeline.end))}
        runner.expect["max_recovery"] = patience
        return survey

    def _try_everything(self, survey: Survey) -> None:
        plan, trials = self._first_plan, self._trials
        is_on_this_disk = (
            plan.profile.backend == "local" and plan.job.replicas == 1 and not plan.job.takes("bucket")
        )
        kind = BuiltCrashes if is_on_this_disk and not self._options.quick else RealCrashes
        crashes = kind(trials, survey, plan.timeout("run"))
        restarts = [
            *tries.kills(survey),
            *tries.preemptions(survey),
            *tries.other_starts(survey, self._ranks),
        ]
        if not survey.epoch:
            self._result.not_reached.append("an epoch's boundary, since no sample was seen to come again")
        if survey.ends_by_itself and not survey.leaves_a_checkpoint:
            self._result.not_reached.append(
                "a start of the job when it has finished, since it then has no file of its checkpoints' names"
            )
        if not self._options.quick:
            self._try_at_length(survey, crashes, restarts)
            return
        crashes.batch(survey.writers[0], [], [])
        for attempt in (*restarts, tries.kill_in_a_save(survey), *tries.storage_faults(survey)):
            if attempt.is_quick:
                trials.make(attempt)

    def _try_at_length(self, survey: Survey, crashes: RealCrashes, restarts: list[Try]) -> None:
        def try_power_losses(batch: Batch) -> None:
            if batch.rank == 0 and not survey.has_a_bucket:
                crashes.try_each(batch, POWER_LOSS)
                crashes.try_each(batch, DATA_LOSS)

        saves, more = survey.kinds_of_save()
        ranks = list(dict.fromkeys(survey.writers[:1] + survey.writers[-1:]))
        if more:
            self._result.not_reached.append(
                f"the saves at step {listed(more)}, which differ from those tried"
            )
        if between := survey.writers[1:-1]:
            self._result.not_reached.append(f"crashes of rank {listed(between)} alone")
        batches = {rank: survey.batches(saves, rank) for rank in ranks}
        first = crashes.batch(ranks[0], batches[ranks[0]][0], list(survey.checkpoints_to_resume().values()))
        for attempt in restarts:
            self._trials.make(attempt)
        crashes.try_each(first, KILL)
        for rank in ranks[1:]:
            crashes.try_each(crashes.batch(rank, batches[rank][0], []), KILL)
        for attempt in tries.storage_faults(survey):
            self._trials.make(attempt)
        try_power_losses(first)
        # The rest of a long save comes last, since it has more of the same.
        for rank in ranks:
            for operations in batches[rank][1:]:
                batch = crashes.batch(rank, operations, [])
                crashes.try_each(batch, KILL)
                try_power_losses(batch)
