"""No process crashes that no fault was aimed at."""

from __future__ import annotations

from trainquake import words
from trainquake.history.crashes import Crash
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.host.protocol import is_service
from trainquake.judge.finding import Finding, finding
from trainquake.words import counted


@check("blast-radius", order=6, diagnosis_order=1)
def blast_radius(run: Timeline) -> Finding:
    bystanders = [crash for crash in run.crashes if crash.aimed is None]
    if not bystanders:
        victims = [f"{describe_crashes(run, [crash])}" for crash in run.crashes]
        summary = (
            f"{counted(len(victims), 'crash', 'crashes')}, and only of a fault's victim"
            if victims
            else "no process crashed"
        )
        return finding("pass", summary, victims, bystanders=0)
    first = bystanders[0]
    alike = [crash for crash in bystanders if (crash.step, crash.cause) == (first.step, first.cause)]
    others = len(bystanders) - len(alike)
    evidence = []
    for crash in bystanders:
        evidence.append(describe_crashes(run, [crash]) + (f" (logs/{crash.log})" if crash.log else ""))
        evidence += [f"    {line}" for line in crash.details[-40:]]
    summary = describe_crashes(run, alike) + (
        f" ({counted(others, 'more crash', 'more crashes')} followed)" if others else ""
    )
    return finding("fail", summary, evidence, bystanders=len(bystanders))


def describe_crashes(run: Timeline, crashes: list[Crash]) -> str:
    first = crashes[0]
    numbers = [crash.component for crash in crashes if isinstance(crash.component, int)]
    who = words.component(first.component) if is_service(first.component) else words.replicas(numbers)
    if run.plan.job.terms.is_one_group:
        who = words.listed(dict.fromkeys(map(run.plan.name_of, numbers)))
    when = f" at step {first.step}" if first.step else "" if is_service(first.component) else " at start-up"
    return f"{who} crashed{when}{run.since_fault(first.t)}: {first.cause}"
