"""For `resume-parity`: what a resumed job goes on to save is what a fault-free run saves.

That shows state which the probe cannot see and which does not move the weights, such as the best loss so far.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from trainquake.history.events import Saved
from trainquake.history.model import Commit, Rank
from trainquake.history.store import SaveMarks, Twin
from trainquake.history.timeline import Timeline
from trainquake.judge.finding import Problem


def save_marks(run: Timeline) -> dict[int, dict[str, SaveMarks]]:
    found: dict[int, dict[str, SaveMarks]] = defaultdict(dict)
    for rank in run.records.ranks:
        for save in rank.saves:
            found[save.step][_name(rank, save)] = SaveMarks(save.weights, save.numbers)
    return dict(found)


def compare_saves(run: Timeline, twin: Twin, exact: Collection[Commit]) -> Iterator[Problem | str]:
    """Failures, and warnings. `exact` are the commits whose bits are the twin's."""
    early = [(rank, save) for rank in run.records.ranks for save in rank.saves if save.t < run.first_fault]
    pairs = [(save, twin.saves.get(save.step, {}).get(_name(rank, save))) for rank, save in early]
    # A number such as the time differs in any two runs.
    numbers = [
        (key, value == other.numbers.get(key))
        for save, other in pairs
        if other
        for key, value in save.numbers.items()
    ]
    repeatable = {key for key, _ in numbers} - {key for key, is_equal in numbers if not is_equal}
    # So do the steps of a job that saves by the clock, or at a signal.
    keeps_its_steps = all(other for _, other in pairs) and not any(
        fault.kind == "terminate" for _, fault in run.plan.kinds()
    )
    for rank in (each for each in run.records.ranks if each.resumed):
        steps = {each.step for each in rank.rounds if each.commit in exact}
        for save in (each for each in rank.saves if each.step in steps):
            said = f"after a resume, {rank.label} saved"
            if (other := twin.saves.get(save.step, {}).get(_name(rank, save))) is None:
                if keeps_its_steps and save.file and (twin.is_whole or save.step < max(twin.steps)):
                    yield (
                        f"{said} {save.file} at step {save.step}, and a fault-free run does not, so it has"
                        " lost what decides that, such as the best loss so far"
                    )
                continue
            for key, digest in save.weights.items():
                if digest != other.weights.get(key, digest):
                    text = (
                        f"{said} other tensors under `{key}` at step {save.step} than a fault-free run does"
                    )
                    yield Problem(f"`{key}` is not restored", f"{text}; are they loaded?")
            for key, value in save.numbers.items():
                if key in repeatable and value != (theirs := other.numbers.get(key, value)):
                    yield (
                        f"{said} `{key}` with another value than a fault-free run does, so it may not be"
                        f" loaded: {value} against {theirs}, at step {save.step}"
                    )
                    repeatable.remove(key)


def _name(rank: Rank, save: Saved) -> str:
    """A temporary file's name may be random."""
    return f"{rank.label}: {'' if save.file.startswith(('tmp', '.tmp')) else save.file}"
