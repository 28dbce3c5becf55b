"""The faults that `trainquake resume` tries, aimed by what the job's first run has shown."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trainquake.explore.resume.survey import Survey, describe
from trainquake.history.events import FileOperation
from trainquake.host.storage.snapshots import DATA_LOSS, KILL, POWER_LOSS
from trainquake.scenario.faults import KINDS, Fault
from trainquake.words import counted

#: A job may reasonably leave these to its storage.
ONLY_IF_STRICT = ("power-loss", "corrupt-checkpoint")


@dataclass(frozen=True)
class Try:
    name: str
    faults: tuple[Fault, ...]
    #: The job is stopped after this step. None lets it run its length.
    until: int | None = None
    #: Whether it starts just as a user's job does, with no warm parent.
    is_cold: bool = False
    #: Keys of `Job` that it has besides those of all tries.
    job: Mapping[str, Any] = field(default_factory=dict)
    #: Whether it is the one of its kind that `--quick` makes.
    is_quick: bool = False
    #: The try that takes its place if its last fault finds no chance to land.
    fallback: Try | None = None

    @property
    def weak_kind(self) -> str:
        return next((each.kind for each in self.faults if each.kind in ONLY_IF_STRICT), "")


def _fault(kind: str, step: int, **keys: Any) -> Fault:
    usual: dict[str, Any] = {"target": "all", "at_step": step, "phase": "before-update"}
    return KINDS[kind](**usual | keys)


def _at(kind: str, operation: FileOperation, **keys: Any) -> Fault:
    target = "all" if kind == "power-loss" else f"rank:{operation.global_rank}"
    return _fault(
        kind, operation.step, target=target, phase="saving", file_operation=operation.number, **keys
    )


def _quick(attempt: Try) -> Try:
    return replace(attempt, is_quick=True)


def _in_mid_epoch(survey: Survey) -> list[int]:
    """The checkpoints that are, or else all."""
    return [
        step for step in survey.checkpoints if not survey.epoch or step % survey.epoch
    ] or survey.checkpoints


def kills(survey: Survey) -> Iterator[Try]:
    first, last_rank = survey.checkpoints[0], f"rank:{survey.world - 1}"
    # Beyond the first epoch, since a job may forget which one it is in. Data that is packed anew in each
    # pass shows no epochs, and the kill then comes late.
    saves, beyond = _in_mid_epoch(survey), survey.epoch or survey.last_step // 2
    step = survey.after(next((save for save in saves[1:] if save > beyond), saves[:2][-1]))
    fault = _fault("kill", step, target=last_rank)
    yield _quick(Try(f"kill in mid-epoch, at step {step}", (fault,), is_cold=True))
    if survey.epoch:
        ends = [each for each in range(survey.epoch, survey.last_step, survey.epoch) if each >= first]
        for end in [each for each in ends if each in survey.checkpoints][:1] or ends[:1]:
            fault = _fault("kill", end + 1, phase="before-forward")
            yield _quick(
                Try(f"kill at an epoch's boundary, after step {end}", (fault,), survey.far_beyond(end))
            )
    # The second comes after a checkpoint that the resumed job has written.
    steps = [survey.after(each) for each in survey.checkpoints[:2]]
    if steps[1:]:
        twice = tuple(_fault("kill", at) for at in steps)
        name = f"kill at step {steps[0]}, and again at step {steps[1]}"
        yield _quick(Try(name, twice, survey.far_beyond(steps[1])))
    kill = _fault("kill", steps[0])
    yield Try(
        f"kill at step {steps[0]}, and again while the job loads",
        (kill, _fault("kill", steps[0], target="rank:0", phase="loading", file_operation=1)),
        until=steps[0] + 1,
    )


def preemptions(survey: Survey) -> Iterator[Try]:
    """A job with no handler only dies, so it gets one SIGTERM."""
    step, grace = survey.after(_in_mid_epoch(survey)[:2][-1]), round(10 + 3 * survey.longest_pause)
    until, operations = survey.far_beyond(step), survey.operations[survey.usual_save][0]
    for signal in dict.fromkeys(["SIGTERM", *survey.handles]):
        # A warm process would get SIGTERM twice, since the one that it stands in for passes that on.
        keys: dict[str, Any] = {"grace": grace, "signal": signal}
        is_cold, is_handled = signal == "SIGTERM", signal in survey.handles
        is_quick = signal == min(survey.handles, default="")
        yield Try(f"{signal} at step {step}", (_fault("terminate", step, **keys),), until, is_cold)
        if is_handled:
            yield replace(_signal_and_a_later_kill(survey, keys, is_cold), is_quick=is_quick)
        if is_handled and survey.world > 1:
            for rank in (0, survey.world - 1):
                fault = _fault("terminate", step, target=f"rank:{rank}", **keys)
                yield Try(f"{signal} to rank {rank} alone, at step {step}", (fault,), until)
            name = f"{signal} to rank 0 at step {step}, and to the others a step later"
            yield Try(name, (_fault("terminate", step, staggered=True, **keys),), until, is_quick=is_quick)
        if is_handled and operations:
            operation = _half_written(operations)
            fault = _fault(
                "terminate", operation.step, phase="saving", file_operation=operation.number, **keys
            )
            yield Try(
                f"{signal} in the save of step {operation.step}, {_where(operation)}",
                (fault,),
                until,
                is_cold,
            )


def _signal_and_a_later_kill(survey: Survey, keys: dict[str, Any], is_cold: bool) -> Try:
    """A handler may save an update that has yet to be counted, or leave a save that hides all later ones."""
    step = survey.after(survey.checkpoints[0])
    signal = _fault("terminate", step, phase="after-update", **keys)
    name = f"{keys['signal']} right after the update of step {step}"
    alone = Try(name, (signal,), survey.far_beyond(step), is_cold)
    if not (later := [survey.after(save) for save in survey.checkpoints if save > step][:2]):
        return alone
    # A job that trains on after the signal may be at its end before the kill's turn has come.
    faults, until = (signal, _fault("kill", later[-1])), survey.far_beyond(later[-1])
    return Try(f"{name}, and a kill at step {later[-1]}", faults, until, is_cold, fallback=alone)


def other_starts(survey: Survey, ranks: Sequence[int]) -> Iterator[Try]:
    """`ranks` has what `{ranks}` stands for in the other tries, and then what it is resumed on."""
    # Early, so that the resumed job has the rest of an epoch to get through.
    step = survey.after(_in_mid_epoch(survey)[0])
    for count in dict.fromkeys(each for each in ranks if each != ranks[0]):
        name = f"kill at step {step}, and a resume on {counted(count, 'rank')}"
        yield _quick(Try(name, (_fault("kill", step),), job={"ranks": [ranks[0], count]}))
    if survey.leaves_a_checkpoint:
        yield _quick(Try("a start of the job when it has finished", (), job={"restart_when_finished": True}))


def kill_in_a_save(survey: Survey) -> Try:
    """The one crash point that `--quick` has."""
    operations = survey.operations[survey.usual_save][survey.writers[0]] or survey.all_of(survey.usual_save)
    return _quick(real_crash(KILL, _half_written(operations)))


def _half_written(operations: list[FileOperation]) -> FileOperation:
    """The point of a save at which the middle one of its objects, or else of its files, is unfinished."""
    objects = [each for each in operations if each.request and each.kind == "create"]
    points = objects or [each for each in operations if each.kind == "finish writing"] or operations
    return points[len(points) // 2]


def real_crash(kind: str, operation: FileOperation) -> Try:
    """In the background, that operation may come in another step, or only in the next save."""
    attempt = crash_point(kind, operation)
    return replace(attempt, until=None) if operation.background else attempt


def crash_point(kind: str, operation: FileOperation) -> Try:
    """It goes on until the job has made that save again, since what a crash left behind may be in its way."""
    fault = _at("power-loss", operation, loses="data") if kind == DATA_LOSS else _at(kind, operation)
    return Try(name_of_crash_point(kind, operation), (fault,), until=operation.step + 1)


def name_of_crash_point(kind: str, operation: FileOperation) -> str:
    what = {KILL: "kill", POWER_LOSS: "power loss", DATA_LOSS: "power loss that keeps all names"}[kind]
    number = f"operation {operation.number} of rank {operation.global_rank}"
    return f"{what} at step {operation.step}, {number}: {_where(operation)}"


def _where(operation: FileOperation) -> str:
    return describe(operation) if operation.kind == "finish writing" else f"before {describe(operation)}"


def storage_faults(survey: Survey) -> Iterator[Try]:
    """Where there is a bucket, the job's files are taken to be only on their way there."""
    yield from _disk_faults(survey)
    yield from _bucket_faults(survey) if survey.has_a_bucket else _lost_files(survey)


def _then_a_kill(survey: Survey, name: str, fault: Fault) -> Try:
    save = survey.usual_save
    following = (each for step in survey.saves if step > save for each in survey.all_of(step))
    # A kill at a step could overtake a save in the background.
    if any(each.background for each in survey.all_of(save)) and (first := next(following, None)):
        return Try(f"{name}, and a kill as the next save begins", (fault, _at("kill", first)))
    step = survey.after(save)
    return Try(f"{name}, and a kill at step {step}", (fault, _fault("kill", step)), until=step + 1)


def _in_the_load(survey: Survey, name: str, kind: str, **keys: Any) -> Try:
    step = survey.after(survey.usual_save)
    fault = _fault(kind, step, target="rank:0", phase="loading", file_operation=1, **keys)
    return Try(
        f"kill at step {step}, and {name} while the job loads", (_fault("kill", step), fault), step + 1
    )


def _disk_faults(survey: Survey) -> Iterator[Try]:
    save = survey.usual_save
    if not (operations := [each for each in survey.all_of(save) if not each.request]):
        return
    firsts = {(each.kind, each.global_rank): each for each in reversed(operations)}
    lasts = {each.global_rank: each for each in operations if each.kind == "finish writing"}
    for rank in dict.fromkeys(survey.writers[:1] + survey.writers[-1:]):
        for each in filter(None, (firsts.get(("create", rank)), lasts.get(rank))):
            attempt = _then_a_kill(
                survey, f"disk full at step {save}, {describe(each)}", _at("disk-full", each)
            )
            yield replace(attempt, is_quick=each is lasts.get(survey.writers[0]))
    for kind in ("write", "fsync", "rename"):
        if first := firsts.get((kind, survey.writers[0])):
            yield _then_a_kill(
                survey, f"disk error at step {save}, {describe(first)}", _at("disk-error", first)
            )
    slow = _at("disk-slow", operations[0], delay=0.05, duration=1.0)
    yield _then_a_kill(survey, f"slow disk at step {save}", slow)
    if not survey.has_a_bucket:
        yield _in_the_load(survey, "a disk error", "disk-error")


def _lost_files(survey: Survey) -> Iterator[Try]:
    save = survey.usual_save
    step = survey.after(save)
    for loses, what in (("all", "all that was not synced"), ("data", "only the data that was not synced")):
        fault = _fault("power-loss", step, loses=loses)
        yield Try(
            f"power loss at step {step}, which loses {what}", (fault,), step + 1, is_quick=loses == "data"
        )
    for damage, what in (
        ("flip", "has bits flipped"),
        ("truncate", "is cut short"),
        ("delete", "is deleted"),
    ):
        fault = _fault("corrupt-checkpoint", step, phase="before-forward", damage=damage)
        name = f"the largest file of the checkpoint of step {save} {what}, and a kill at step {step}"
        yield Try(name, (fault, _fault("kill", step)), step + 1, is_quick=damage == "truncate")


def _bucket_faults(survey: Survey) -> Iterator[Try]:
    save = survey.usual_save
    if not (requests := [each for each in survey.all_of(save) if each.request]):
        return
    for first in {each.request: each for each in reversed(requests)}.values():
        yield _then_a_kill(
            survey, f"status 500 at step {save}, {describe(first)}", _at("bucket-error", first)
        )
    last = _half_written(requests)
    outage = _at("bucket-error", last, status=503, whole_save=True)
    attempt = _then_a_kill(
        survey, f"status 503 for the rest of the save of step {save}, from {describe(last)}", outage
    )
    # Its client would otherwise take minutes to give up.
    yield replace(attempt, job={"env": {"AWS_MAX_ATTEMPTS": "2"}}, is_quick=True)
    slow = _at("bucket-slow", requests[0], delay=1.0, duration=2.0)
    yield _then_a_kill(survey, f"slow replies at step {save}", slow)
    yield _in_the_load(survey, "status 500", "bucket-error")
