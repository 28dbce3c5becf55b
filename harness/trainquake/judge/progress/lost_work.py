"""A job that restarts goes back no further than its last complete checkpoint, and not to a damaged one."""

from __future__ import annotations

from collections.abc import Iterator

from trainquake.history.alignment import steps_read
from trainquake.history.checkpoints import FailedSave, failed_saves, last_complete, saves_of
from trainquake.history.events import FileOperation
from trainquake.history.model import InjectionRecord
from trainquake.history.resumes import JobRestart, restarts, resumes
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.judge import wording
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.finding import Finding, failure, finding
from trainquake.judge.progress.finished_jobs import anomalies_when_finished
from trainquake.judge.state.comparison import DRIVES_UPDATES, HeldState, Pairing
from trainquake.judge.state.pairings import load_with_save
from trainquake.words import counted

CANNOT_START, NOTHING_SAVED = "cannot start again", "nothing was saved"
_NEEDS_A_FLAG = (
    ". It did not read that checkpoint: if it has to be told to resume, give those arguments as"
    " --restart-args, or as job.restart_args"
)


@check("lost-work", order=11, diagnosis_order=0)
def lost_work(run: Timeline) -> Finding:
    if run.records.started and run.records.started.format < 3:
        return finding("skipped", "this run did not record its checkpoints")
    again, failed = restarts(run), [each for each in failed_saves(run.records) if each.carried_on]
    warnings = [_failed_save("failed save", save, save.operation.t) for save in failed]
    warnings += [
        Anomaly("resumed without its bucket", each.t, facts={"resumed": each.step})
        for each in again
        if each.step and run.plan.job.takes("bucket") and not _has_read_the_bucket(run, each)
    ]
    return _judge(run, again, failed).warning_of(run, warnings)


def has_ended_at_a_signal(run: Timeline) -> bool:
    """Whether it handled a signal, was started again, and ended. Only a twin shows if it had steps left."""
    last = run.injection_before(run.end)
    return last is not None and bool(last.signalled) and _has_only_started_since(run, last)


def _has_only_started_since(run: Timeline, fault: InjectionRecord) -> bool:
    if not run.ended_by_itself or run.records.current(0).number <= fault.fired.attempt:
        return False
    starts = (rank for rank in run.records.ranks if rank.joined.t > fault.start)
    return not any(round_.committed for rank in starts for round_ in rank.rounds)


def _has_read_the_bucket(run: Timeline, restart: JobRestart) -> bool:
    attempts = {rank.joined.attempt for rank in restart.ranks}
    return any(
        each.request and each.kind == "open" and each.attempt in attempts
        for each in run.records.file_operations
    )


def _judge(run: Timeline, again: list[JobRestart], failed: list[FailedSave]) -> Finding:
    anomalies = [anomaly for restart in again for anomaly in _anomalies(run, restart, failed)]
    if anomalies := [*anomalies, *(list(anomalies_when_finished(run)) or _broke_down(run))]:
        return failure(run, anomalies)
    last = max((each.t for each in again), default=0.0)
    for damage in (each for each in _damage(run) if each.t > last):
        why = f"{damage.path} was damaged, and the job never had to resume; add a kill after that fault"
        return finding("inconclusive", why)
    if stopped := _stopped_for_good(run):
        why = f"the job exited with status 0 after {stopped.label} at step {stopped.fired.step}"
        return finding("inconclusive", f"{why}, and was not started again")
    if has_ended_at_a_signal(run) and (twin := run.references.twin) and twin.problem:
        why = "the job made no step when it was started again, and no fault-free run shows if it had any left"
        return finding("inconclusive", f"{why}: {twin.problem}")
    if (finished := run.records.restarted_when_finished) and not again:
        return finding(
            "pass", f"started again after its last step, {finished.step}, the job ended and changed nothing"
        )
    if not again:
        return finding("skipped", "the job never restarted as a whole")
    if not (run.records.checkpoints or saves_of(run.records)):
        why = "no checkpoint was seen, so there is none to go back to"
        if run.plan.job.terms.continuity_check == "lost-work":
            fix = "aim the fault after a save, and save under {run_dir}"
            return finding("inconclusive", f"{why}; {fix}", cause=NOTHING_SAVED)
        return finding("skipped", why)
    redone = [max(0, _reached(run, each) - each.step) for each in again]
    evidence = [f"resumed from step {each.step}, after step {_reached(run, each)}" for each in again]
    summary = (
        f"{counted(len(again), 'restart')}, from no further back than the last complete checkpoint;"
        f" {counted(sum(redone), 'step')} had to be redone"
    )
    return finding("pass", summary, evidence, redone=sum(redone))


def _anomalies(run: Timeline, restart: JobRestart, failed: list[FailedSave]) -> Iterator[Anomaly]:
    records, step = run.records, restart.step
    complete = last_complete(records, restart.t, step)
    if _could_not_read(run, restart):
        complete = last_complete(records, restart.t, step, unread=complete)
    if step < complete:
        lost = _read_in_vain(run, restart, complete) or _NEEDS_A_FLAG * _has_ignored_its_checkpoints(
            run, restart
        )
        facts = {"resumed": step, "complete": complete, "lost": lost}
        yield Anomaly("went back too far", restart.t, facts=facts)
    for save in failed:
        if save.operation.t < restart.t and max(step, complete) < save.operation.step:
            yield _failed_save("carried on after a failed save", save, restart.t, resumed=step)
            break
    for damage in _damage(run):
        if damage.step == step and damage.t < restart.t and _is_trained_on(run, restart, damage):
            yield Anomaly(
                "trained on from a damaged checkpoint", restart.t, part=damage.path, facts={"resumed": step}
            )


def _read_in_vain(run: Timeline, restart: JobRestart, complete: int) -> str:
    """As the end of a sentence: what a job that has read its checkpoint, and begun afresh, lacks of it."""
    rank = restart.ranks[0]
    earlier = [other for other in run.records.ranks if other.joined.t < restart.t]
    if rank.began is None or complete not in steps_read(run.records, earlier, rank.began.t):
        return ""
    saves = (save.held for other in earlier for save in other.saves if save.step == complete)
    rounds = (round_ for other in earlier for round_ in other.rounds if round_.step == complete)
    commits = filter(None, (HeldState.after(run, round_) for round_ in rounds))
    held = [HeldState.of(run, save) for save in saves] or list(commits)
    differences = Pairing(HeldState.of(run, rank.began.held), held).differences()
    lost = [
        f"{wording.owners([each.owner])}: {wording.cause_in_words(each.anomaly('', 0, 0, ''))}"
        for each in differences
        if each.kind in ("parameters", "optimizer")
    ]
    return f". It read that checkpoint, but does not hold {'; nor '.join(lost[:3])}" if lost else ""


def _has_ignored_its_checkpoints(run: Timeline, restart: JobRestart) -> bool:
    """Whether no restart has read any, in a job that may only need to be told to."""
    job = run.plan.job
    has_lost_files = any(each.kind in ("power-loss", "corrupt-checkpoint") for each in run.plan.faults)
    if restart.step or has_lost_files or job.restart_args or not job.restart_policy.spreads_crashes:
        return False
    first_start = [rank for rank in run.records.ranks if rank.start == run.records.ranks[0].start]
    return not steps_read(run.records, first_start, run.end)


def _is_trained_on(run: Timeline, restart: JobRestart, damage: FileOperation) -> bool:
    """Not so if the job has a second copy, or has saved that step again since."""
    saves = (each for each in saves_of(run.records) if each.step == damage.step)
    if any(damage.t < each.t < restart.t for each in saves):
        return False
    reads = (
        each for each in run.records.disk_reads if each.t > damage.t and each.path.endswith(f"/{damage.path}")
    )
    own = (each for each in resumes(run) if each.rank in restart.ranks and not each.is_resharded)
    differences = (difference for resume in own for difference in load_with_save(run, resume).differences())
    return any(reads) or any(difference.kind in ("parameters", *DRIVES_UPDATES) for difference in differences)


def _could_not_read(run: Timeline, restart: JobRestart) -> bool:
    since = max((each.t for each in run.lineage.commits if each.t < restart.t), default=0.0)
    until = max((rank.ready or rank.joined).t for rank in restart.ranks)
    errors = (each for each in run.records.file_operations if each.error and each.kind in ("open", "read"))
    attempts = {rank.joined.attempt for rank in restart.ranks}
    return any(since < each.t < until and each.attempt in attempts for each in errors)


def _broke_down(run: Timeline) -> Iterator[Anomaly]:
    ending, job = run.records.ending, run.plan.job
    if ending is None or job.terms.continuity_check != "lost-work":
        return
    last = run.injection_before(run.end)
    after = f" after {last.label} at step {last.fired.step}" if last else ""
    if run.records.restarted_when_finished:
        last, after = None, " when it has finished"
    if ending.reason == "stalled":
        yield Anomaly(
            "hung",
            run.end,
            facts={"detail": ending.detail, "after": after and f", and did not recover{after}"},
        )
    elif last and _has_only_started_since(run, last):
        records, twin = run.records, run.references.twin
        saved = [each.step for each in records.file_operations]
        saved += [save.step for rank in records.ranks for save in rank.saves]
        had_steps_left = last.signalled and twin and twin.last_step > run.last_step
        if had_steps_left or max(saved, default=0) < run.last_step:
            yield Anomaly("took itself for finished", run.end, facts={"after": after})
    elif ending.reason == "job-died":
        crash = next((each for each in reversed(run.crashes) if each.aimed is None), None)
        if crash is None:
            why = "its launcher did not restart it" if job.restart_policy.restarts else "nothing restarts it"
            yield Anomaly("not restarted", run.end, facts={"after": after, "reason": why})
        else:
            what = "cannot start again" if crash.step is None else f"crashes after step {crash.step - 1}"
            last_words = crash.details[-1:] if crash.cause.startswith("exit status") else []
            error = ": ".join([crash.cause, *last_words])
            yield Anomaly(CANNOT_START, crash.t, facts={"what": what, "after": after, "error": error})


def _stopped_for_good(run: Timeline) -> InjectionRecord | None:
    """The fatal fault after which a job ended as if it had finished. Its resume was never tried."""
    records = run.records
    if run.plan.job.terms.continuity_check != "lost-work" or not records.ending:
        return None
    fatal = (each for each in records.injections.values() if each.fault.fatal and each.landed)
    last = max(fatal, key=lambda each: each.start, default=None)
    if last is None or records.ending.reason != "job-ended":
        return None
    # A launcher such as torchrun starts new ranks within one attempt.
    has_new_ranks = any(rank.joined.t > last.start for rank in records.ranks)
    return None if has_new_ranks or records.current(last.component).number > last.fired.attempt else last


def _damage(run: Timeline) -> list[FileOperation]:
    return [each for each in run.records.file_operations if each.kind == "corrupt"]


def _reached(run: Timeline, restart: JobRestart) -> int:
    return next((each.step for each in reversed(run.lineage.commits) if each.t < restart.t), 0)


def _failed_save(kind: str, save: FailedSave, t: float, **facts: int) -> Anomaly:
    operation = save.operation
    where = f", at {operation.line}" if operation.line else ""
    said = f"{operation.request or operation.kind} of {operation.path}{where}: {operation.error}"
    return Anomaly(kind, t, line=operation.line, facts={"saved": operation.step, "operation": said, **facts})
