"""Signs of whether some state that a resume has lost is of use to the job."""

from __future__ import annotations

from trainquake.history.outcomes import outcome_of
from trainquake.history.references import Outcome
from trainquake.history.timeline import Timeline
from trainquake.host.protocol import NUMBERS
from trainquake.judge import wording
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.outcome.departures import has_the_same_rates
from trainquake.judge.state.comparison import NUMBER, Difference, as_number
from trainquake.judge.state.habits import habits_of
from trainquake.judge.state.restoration import NotRestored


def may_hold_a_nan(difference: Difference) -> bool:
    saved = difference.other
    is_a_float = (
        difference.kind == NUMBER and as_number(saved) is not None and not saved.lstrip("-").isdigit()
    )
    return is_a_float or difference.kind != NUMBER or saved.startswith(NUMBERS)


def seems_to_be_state(lost: NotRestored) -> bool:
    """Not so a flag, or the index of an inner loop."""
    difference, saved = lost.difference, lost.difference.other
    if saved.isdigit():
        return difference.cause == "not loaded" or int(saved) >= max(2, lost.anomaly.facts["resumed"])
    return saved not in ("True", "False", "None") or difference.name.endswith(".training")


def passes_have_changed(run: Timeline, lost: NotRestored) -> bool:
    """Whether a generator or statistics that the twin's passes move stand still after that resume."""
    twin, own, resumed = run.references.twin, outcome_of(run), lost.anomaly.facts["resumed"]

    def values(outcome: Outcome, name: str) -> list[str | None]:
        later = (ranks.get(lost.anomaly.who) for step, ranks in outcome.steps.items() if step > resumed)
        return [digests.parts.get(name) for digests in later if digests and digests.parts][:3]

    return twin is not None and any(
        len(set(values(twin, name))) == len(values(own, name)) == 3 and len(set(values(own, name))) == 1
        for name in habits_of(run).own
    )


def schedulers_to_rewind(run: Timeline, lost: list[NotRestored]) -> list[str]:
    """Those that were not restored, in a job whose learning rates are the twin's all the same."""
    names = dict.fromkeys(each.difference.name for each in lost if each.difference.kind == "scheduler")
    untried, twin = [name for name in names if name not in run.references.is_rebuilt], run.references.twin
    if not untried or twin is None or twin.problem or not outcome_of(run).disturbed_after:
        return []
    return untried if has_the_same_rates(outcome_of(run), twin) else []


def lost_averages(run: Timeline, own: Outcome, twin: Outcome) -> list[Anomaly]:
    """Copies of the weights, and buffers, that move at most steps, and that still differ at the last."""
    habits, resumed = habits_of(run), min(own.disturbed_after)
    # The last steps may have no digest, since a job can be stopped at any point.
    latest = {
        rank: (mine.parts, theirs.parts)
        for step, ranks in own.steps.items()
        for rank, mine in ranks.items()
        if step > resumed + 1
        and mine.parts
        and (theirs := twin.steps.get(step, {}).get(rank))
        and theirs.parts
    }
    found = {}
    for rank, (parts, twins) in latest.items():
        for name, digest in parts.items():
            kind, owner = habits.kinds.get(name, ""), wording.owner_of(name)
            if (
                kind in ("other parameters", "copy", "statistics", "buffers")
                and digest != twins.get(name, digest)
                and habits.moves(name) > 0.5
            ):
                facts = {"what": wording.label(owner, kind), "resumed": resumed}
                found[name] = Anomaly(
                    "lost average", step=resumed + 1, who=rank, part=owner, part_kind=kind, facts=facts
                )
    return list(found.values())
