"""Finds where one outcome departs from its twin's, as far as the job repeats itself at all.

Whatever the two disagree on before the first resume is left out, and so is whatever two twins disagree on.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from trainquake.history.checkpoints import path_pattern
from trainquake.history.outcomes import BATCHES, SAMPLES
from trainquake.history.references import Outcome, StepDigests
from trainquake.host.protocol import DATA, INDICES, INPUTS, LOADED, TARGETS
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.wording import learning_rate_pair
from trainquake.words import counted

#: The view that says most about what the model was given comes first.
_VIEWS = (SAMPLES, INPUTS, BATCHES, LOADED, TARGETS, INDICES)
#: Where bits do not repeat, two runs drift apart, so only this many steps after a resume are compared.
_CLOSE_STEPS = 3
#: A loss differs there if its gap is this many times the widest before the resume, and at least this share.
_GAPS, _LEAST_GAP = 100, 1e-4
_FEWEST_STEPS_FOR_A_GAP = 4

_Step = dict[str, StepDigests]


@dataclass
class Departures:
    #: The first difference in the steps, and those in what was saved and left.
    failures: list[Anomaly] = field(default_factory=list)
    warnings: list[Anomaly] = field(default_factory=list)
    #: The steps after a resume that were the twin's in their bits, and in their data.
    exact_steps: int = 0
    same_batches: int = 0
    #: Those whose loss was close to the twin's, where bits do not repeat.
    close_steps: int = 0
    compared_files: bool = False
    #: Why bits were not compared, or not to the end.
    not_exact: str = ""
    #: Whether a second twin could still show that some of it differs in any two runs.
    needs_a_second_twin: bool = False


def departures(own: Outcome, twin: Outcome, second_twin: Outcome | None = None) -> Departures:
    found, resumed = Departures(), min(own.disturbed_after, default=own.last_step)
    earlier = list(_pairs(own, twin, 1, resumed))
    if second_twin:
        earlier += _pairs(second_twin, twin, 1, second_twin.regular_until)
    has_bits = _all_equal(_states(*pair) for _, *pair in earlier)
    has_batches = _all_equal(_batches(*pair) for _, *pair in earlier)
    has_rates = _all_equal(_rates(*pair) for _, *pair in earlier)
    gaps = [gap for step, *pair in earlier if step <= resumed for gap, _, _ in _loss_gaps(*pair)]
    widest_gap = max(_GAPS * max(gaps), _LEAST_GAP) if len(gaps) >= _FEWEST_STEPS_FOR_A_GAP else None
    found.not_exact = "" if has_bits else "the job does not repeat its bits from run to run"
    exact_until = resumed
    for step, mine, theirs in _pairs(own, twin, resumed + 1, own.regular_until):
        since = max(at for at in own.disturbed_after if at < step)
        is_close = step <= since + _CLOSE_STEPS and since == resumed
        batches, states, rates = _batches(mine, theirs), _states(mine, theirs), _rates(mine, theirs)
        if has_batches and batches and batches[0] != batches[1] and (passes := _other_passes(mine, theirs)):
            found.failures.append(_anomaly("accumulation", step, since, **passes))
        elif has_batches and batches and batches[0] != batches[1]:
            found.failures.append(
                _anomaly("data position", step, since, _first_with_another_batch(mine, theirs))
            )
        elif has_rates and (has_bits or is_close) and rates and rates[0] != rates[1]:
            pair = next(learning_rate_pair(*both) for both in zip(*rates, strict=True) if both[0] != both[1])
            found.failures.append(_anomaly("learning rate", step, since, rates=pair))
        elif has_bits and states and states[0] != states[1]:
            if (
                own.sums_in_any_order
                and step == since + 1
                and not any(gap for gap, _, _ in _loss_gaps(mine, theirs))
            ):
                has_bits, widest_gap = False, None
                found.not_exact = "after a restart, DDP sums the first step's gradients in a different order"
            elif has_batches and (passes := _other_passes(mine, theirs)):
                found.failures.append(_anomaly("accumulation", step, since, **passes))
            else:
                found.failures.append(_anomaly("update", step, since))
        elif not has_bits and is_close and widest_gap:
            found.close_steps += 1
            for gap, loss, twins in _loss_gaps(mine, theirs):
                if gap > widest_gap and not found.failures:
                    found.failures.append(_anomaly("loss", step, since, own=loss, twin=twins))
        if found.failures:
            break
        exact_until = step if has_bits else exact_until
        found.exact_steps += has_bits and states is not None
        found.same_batches += has_batches and batches is not None
    if has_bits and own.regular_until < own.last_step:
        found.not_exact = f"from step {own.regular_until + 1} on, the replicas did not all train together"
    is_exact = not (found.failures or found.not_exact)
    if is_exact and own.last_step == twin.last_step:
        for rank in own.at_exit.keys() & twin.at_exit.keys():
            if own.at_exit[rank] != twin.at_exit[rank] and not found.failures:
                found.failures.append(_anomaly("update", own.last_step, max(own.disturbed_after, default=0)))
    _compare_saves(own, twin, second_twin, range(resumed + 1, exact_until + 1), found)
    if length := _other_length(own, twin, second_twin):
        (found.failures if is_exact else found.warnings).append(length)
    elif is_exact and own.files is not None and twin.files is not None:
        found.compared_files = True
        _compare_files(own.files, twin.files, second_twin.files if second_twin else None, found)
    found.needs_a_second_twin = second_twin is None and (found.needs_a_second_twin or bool(found.failures))
    return found


def repeatability(own: Outcome, twin: Outcome) -> tuple[bool, bool]:
    """Whether two runs with no fault have the same bits, and whether they have the same batches."""
    pairs = [pair for _, *pair in _pairs(own, twin, 1, own.last_step)]
    return _all_equal(_states(*pair) for pair in pairs), _all_equal(_batches(*pair) for pair in pairs)


def has_the_same_rates(own: Outcome, twin: Outcome) -> bool:
    return _all_equal(_rates(*pair) for _, *pair in _pairs(own, twin, 1, own.last_step))


def _pairs(own: Outcome, twin: Outcome, first: int, last: int) -> Iterator[tuple[int, _Step, _Step]]:
    steps = (step for step in own.steps if first <= step <= last and step in twin.steps)
    return ((step, own.steps[step], twin.steps[step]) for step in steps)


def _all_equal(pairs: Iterator[tuple[Any, Any] | None]) -> bool:
    return {pair[0] == pair[1] for pair in pairs if pair} == {True}


def _both(own: _Step, twin: _Step) -> list[tuple[StepDigests, StepDigests]]:
    return [(own[rank], twin[rank]) for rank in sorted(own.keys() & twin.keys())]


def _states(own: _Step, twin: _Step) -> tuple[Any, Any] | None:
    pairs = [(mine.state, theirs.state) for mine, theirs in _both(own, twin) if mine.state and theirs.state]
    return ([mine for mine, _ in pairs], [theirs for _, theirs in pairs]) if pairs else None


def _rates(own: _Step, twin: _Step) -> tuple[Any, Any]:
    pairs = _both(own, twin)
    return [mine.learning_rates for mine, _ in pairs], [theirs.learning_rates for _, theirs in pairs]


def _batches(own: _Step, twin: _Step) -> tuple[list[int], list[int]] | None:
    """The samples of the global batch, whatever their order and their rank."""
    pairs = _both(own, twin)
    for view in _VIEWS:
        if pairs and all(view in mine.views and view in theirs.views for mine, theirs in pairs):
            mine, theirs = (
                sorted(itertools.chain(*(pair[side].views[view] for pair in pairs))) for side in (0, 1)
            )
            # A start's first pass may come before its model is watched.
            if len(mine) == len(theirs) or view in (SAMPLES, LOADED) or not set(mine) <= set(theirs):
                return mine, theirs
    return None


def _other_passes(own: _Step, twin: _Step) -> dict[str, Any] | None:
    """How many batches went into each one's step, if that alone differs."""
    for mine, theirs in _both(own, twin)[:1]:
        one, other = mine.views.get(BATCHES, ()), theirs.views.get(BATCHES, ())
        if one and other and len(one) != len(other) and one[: len(other)] == other[: len(one)]:
            return {"own": counted(len(one), "batch", "batches"), "twin": len(other)}
    return None


def _first_with_another_batch(own: _Step, twin: _Step) -> str:
    return next(
        (rank for rank in sorted(own.keys() & twin.keys()) if own[rank].views != twin[rank].views), ""
    )


def _loss_gaps(own: _Step, twin: _Step) -> Iterator[tuple[float, float, float]]:
    for mine, theirs in _both(own, twin):
        if mine.loss is not None and theirs.loss is not None:
            yield abs(mine.loss - theirs.loss) / max(abs(theirs.loss), 1e-12), mine.loss, theirs.loss


def _anomaly(kind: str, step: int, resumed: int, who: str = "", **facts: Any) -> Anomaly:
    after = f"step {step}, after the resume from step {resumed}, is not the fault-free run's:"
    return Anomaly(kind, step=step, who=who, facts={"after": after, **facts})


def _compare_saves(
    own: Outcome, twin: Outcome, second_twin: Outcome | None, steps: range, found: Departures
) -> None:
    tensors_repeat, numbers_repeat = dict[str, bool](), dict[str, bool]()
    keeps_its_steps = True
    for other, until in ((own, steps.start - 1), (second_twin, twin.last_step - 1)):
        for step, saves in other.saves.items() if other else ():
            for name, save in saves.items() if step <= until else ():
                if twins := twin.saves.get(step, {}).get(name):
                    # One key may have both numbers and tensors under it.
                    for key, digest in save.tensors.items():
                        tensors_repeat[key] = tensors_repeat.get(key, True) and digest == twins.tensors.get(
                            key
                        )
                    for key, value in save.numbers.items():
                        numbers_repeat[key] = numbers_repeat.get(key, True) and value == twins.numbers.get(
                            key
                        )
                # A job may save by the clock.
                keeps_its_steps &= twins is not None
    reported = set()
    for step in (step for step in steps if step < twin.last_step or twin.ended_by_itself):
        for name, save in own.saves.get(step, {}).items():
            who, twins = name.partition(":")[0], twin.saves.get(step, {}).get(name)
            if twins is None:
                if keeps_its_steps and save.file and step not in own.disturbed_after and name not in reported:
                    reported.add(name)
                    found.warnings.append(Anomaly("extra save", step=step, who=who, part=save.file))
                continue
            for key, digest in save.tensors.items():
                if digest != twins.tensors.get(key) and tensors_repeat.get(key, True) and key not in reported:
                    reported.add(key)
                    found.failures.append(Anomaly("saved tensors", step=step, who=who, part=key))
            for key, value in save.numbers.items():
                if (
                    value != (theirs := twins.numbers.get(key, value))
                    and numbers_repeat.get(key, True)
                    and key not in reported
                ):
                    reported.add(key)
                    found.needs_a_second_twin |= key not in numbers_repeat
                    values = "" if "#" in value + theirs else f": {value} against {theirs}"
                    found.warnings.append(
                        Anomaly("saved number", step=step, who=who, part=key, facts={"values": values})
                    )


def _compare_files(
    own: dict[str, str], twin: dict[str, str], second_twin: dict[str, str] | None, found: Departures
) -> None:
    patterns = {path_pattern(path) for path in own}
    for path, digest in sorted(twin.items()):
        if own.get(path) == digest or (second_twin is not None and second_twin.get(path) != digest):
            continue
        if not digest.startswith(DATA):
            # One that has grown is a log.
            is_as_long = path in own and own[path].partition("/")[2] == digest.partition("/")[2]
            if is_as_long and not found.warnings and not _may_be_a_checksum(path, twin):
                found.needs_a_second_twin = True
                found.warnings.append(Anomaly("other file", part=path))
        elif path in own:
            found.failures.append(Anomaly("final file", part=path))
        elif path_pattern(path) not in patterns:
            # A save at a signal may have pushed an older checkpoint out.
            found.failures.append(Anomaly("missing file", part=path))


def _may_be_a_checksum(path: str, files: dict[str, str]) -> bool:
    """Equal checkpoints need not have equal bytes, so what is numbered or named like one says nothing."""
    stems = (os.path.splitext(other)[0] for other, digest in files.items() if digest.startswith(DATA))
    return path_pattern(path) != path or path.startswith(tuple(stems))


def _other_length(own: Outcome, twin: Outcome, second_twin: Outcome | None) -> Anomaly | None:
    if second_twin and second_twin.ended_by_itself and second_twin.last_step != twin.last_step:
        return None
    if twin.ended_by_itself and own.last_step > twin.last_step:
        facts = {"own": f"went on to step {own.last_step}", "twin": f"ends at step {twin.last_step}"}
    elif own.ended_by_itself and own.last_step < twin.last_step:
        end = f"ends at step {twin.last_step}" if twin.ended_by_itself else "goes on"
        facts = {"own": f"ended at step {own.last_step}", "twin": end}
    else:
        return None
    gap = own.last_step - twin.last_step
    if own.ended_by_itself and twin.ended_by_itself and (epochs := _whole_epochs(twin, abs(gap))):
        facts["epochs"] = f"{counted(epochs, 'whole epoch')} {'more' if gap > 0 else 'fewer'}"
        return Anomaly("number of epochs", step=own.last_step, facts=facts)
    return Anomaly("length", step=own.last_step, facts=facts)


def _whole_epochs(twin: Outcome, steps: int) -> int:
    """How many passes over its data take the twin that many steps, if each has the same order. Otherwise 0.

    Where the order changes, an epoch that is skipped or made twice shows in the batches.
    """

    def comes_again(after: int) -> bool:
        later = (step for step in twin.steps if step + after in twin.steps)
        return _all_equal(_batches(twin.steps[step], twin.steps[step + after]) for step in later)

    epoch = next((length for length in range(1, steps + 1) if steps % length == 0 and comes_again(length)), 0)
    return steps // epoch if epoch > 1 else 0
