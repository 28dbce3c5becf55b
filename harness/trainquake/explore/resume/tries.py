"""The faults that `trainquake resume` tries, aimed by what the job's first run has shown."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from trainquake.explore.resume.survey import Survey, describe
from trainquake.history.events import FileOperation
from trainquake.host.storage.snapshots import DATA_LOSS, KILL, POWER_LOSS
from trainquake.scenario.faults import KINDS, Fault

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


def kills(survey: Survey) -> Iterator[Try]:
    first, last_rank = survey.checkpoints[0], f"rank:{survey.world - 1}"
    in_mid_epoch = [step for step in survey.checkpoints if not survey.epoch or step % survey.epoch]
    save = (in_mid_epoch or survey.checkpoints)[:2][-1]
    step = survey.after(save)
    yield Try(f"kill in mid-epoch, at step {step}", (_fault("kill", step, target=last_rank),), is_cold=True)
    if survey.epoch:
        ends = [each for each in range(survey.epoch, survey.last_step, survey.epoch) if each >= first]
        for end in [each for each in ends if each in survey.checkpoints][:1] or ends[:1]:
            fault = _fault("kill", end + 1, phase="before-forward")
            yield Try(f"kill at an epoch's boundary, after step {end}", (fault,), survey.far_beyond(end))
    # The second comes after a checkpoint that the resumed job has written.
    steps = [survey.after(each) for each in survey.checkpoints[:2]]
    if steps[1:]:
        yield Try(
            f"kill at step {steps[0]}, and again at step {steps[1]}",
            tuple(_fault("kill", at) for at in steps),
            survey.far_beyond(steps[1]),
        )
    kill = _fault("kill", steps[0])
    yield Try(
        f"kill at step {steps[0]}, and again while the job loads",
        (kill, _fault("kill", steps[0], target="rank:0", phase="loading", file_operation=1)),
        until=steps[0] + 1,
    )
    grace = round(10 + 3 * survey.longest_pause)
    terminate = _fault("terminate", step, grace=grace)
    yield Try(f"SIGTERM at step {step}", (terminate,), survey.far_beyond(step), is_cold=True)


def crash_point(kind: str, operation: FileOperation) -> Try:
    """It goes on until the job has made that save again, since what a crash left behind may be in its way."""
    fault = _at("power-loss", operation, loses="data") if kind == DATA_LOSS else _at(kind, operation)
    return Try(name_of_crash_point(kind, operation), (fault,), until=operation.step + 1)


def name_of_crash_point(kind: str, operation: FileOperation) -> str:
    what = {KILL: "kill", POWER_LOSS: "power loss", DATA_LOSS: "power loss that keeps all names"}[kind]
    where = describe(operation) if operation.kind == "finish writing" else f"before {describe(operation)}"
    number = f"operation {operation.number} of rank {operation.global_rank}"
    return f"{what} at step {operation.step}, {number}: {where}"


def storage_faults(survey: Survey) -> Iterator[Try]:
    save = survey.usual_save
    step, operations = survey.after(save), survey.all_of(save)
    kill = _fault("kill", step)

    def then_a_kill(name: str, fault: Fault) -> Try:
        return Try(f"{name}, and a kill at step {step}", (fault, kill), until=step + 1)

    firsts = {(each.kind, each.global_rank): each for each in reversed(operations)}
    lasts = {each.global_rank: each for each in operations if each.kind == "finish writing"}
    for rank in dict.fromkeys(survey.writers[:1] + survey.writers[-1:]):
        for each in filter(None, (firsts.get(("create", rank)), lasts.get(rank))):
            yield then_a_kill(f"disk full at step {save}, {describe(each)}", _at("disk-full", each))
    for kind in ("write", "fsync", "rename"):
        if first := firsts.get((kind, survey.writers[0])):
            yield then_a_kill(f"disk error at step {save}, {describe(first)}", _at("disk-error", first))
    yield then_a_kill(f"slow disk at step {save}", _at("disk-slow", operations[0], delay=0.05, duration=1.0))
    at_the_load = _fault("disk-error", step, target="rank:0", phase="loading", file_operation=1)
    yield Try(
        f"kill at step {step}, and a disk error while the job loads", (kill, at_the_load), until=step + 1
    )
    for loses, what in (("all", "all that was not synced"), ("data", "only the data that was not synced")):
        yield Try(
            f"power loss at step {step}, which loses {what}",
            (_fault("power-loss", step, loses=loses),),
            step + 1,
        )
    for damage, what in (
        ("flip", "has bits flipped"),
        ("truncate", "is cut short"),
        ("delete", "is deleted"),
    ):
        fault = _fault("corrupt-checkpoint", step, phase="before-forward", damage=damage)
        yield then_a_kill(f"the largest file of the checkpoint of step {save} {what}", fault)
