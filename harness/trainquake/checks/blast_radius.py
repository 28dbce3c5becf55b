"""No process dies that no fault was aimed at."""

from __future__ import annotations

from trainquake import words
from trainquake.checks.finding import Finding, finding
from trainquake.history.deaths import Death
from trainquake.history.timeline import Timeline
from trainquake.wire import LIGHTHOUSE
from trainquake.words import counted


def check(run: Timeline) -> Finding:
    bystanders = [death for death in run.deaths if death.aimed is None]
    if not bystanders:
        victims = [f"{story_of(run, [death])}" for death in run.deaths]
        summary = (
            f"{counted(len(victims), 'death')}, and no bystander among them" if victims else "nothing died"
        )
        return finding("pass", summary, victims, bystanders=0)
    first = bystanders[0]
    alike = [death for death in bystanders if (death.step, death.cause) == (first.step, first.cause)]
    others = len(bystanders) - len(alike)
    evidence = []
    for death in bystanders:
        evidence.append(story_of(run, [death]) + (f" (logs/{death.log})" if death.log else ""))
        evidence += [f"    {line}" for line in death.details[-40:]]
    summary = story_of(run, alike) + (f" ({counted(others, 'more death')} followed)" if others else "")
    return finding("fail", summary, evidence, bystanders=len(bystanders))


def story_of(run: Timeline, deaths: list[Death]) -> str:
    first = deaths[0]
    who = (
        "the lighthouse" if first.replica == LIGHTHOUSE else words.replicas(death.replica for death in deaths)
    )
    when = f" at step {first.step}" if first.step else "" if first.replica == LIGHTHOUSE else " at start-up"
    return f"{who} died{when}{run.since_fault(first.t)}: {first.cause}"
