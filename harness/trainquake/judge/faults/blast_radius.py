"""No process crashes that no fault was aimed at."""

from __future__ import annotations

import re

from trainquake import words
from trainquake.history.crashes import Crash
from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.host.protocol import is_service
from trainquake.judge import wording
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.finding import Finding, failure, finding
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
    evidence = []
    for crash in bystanders:
        evidence.append(describe_crashes(run, [crash]) + (f" (logs/{crash.log})" if crash.log else ""))
        evidence += [f"    {line}" for line in crash.details[-40:]]
    failed = failure(run, [_anomaly(run, alike)], bystanders=len(bystanders))
    failed.evidence = finding("fail", "", evidence).evidence
    if others := len(bystanders) - len(alike):
        failed.summary += f" ({counted(others, 'more crash', 'more crashes')} followed)"
    return failed


def describe_crashes(run: Timeline, crashes: list[Crash]) -> str:
    return wording.say(run, _anomaly(run, crashes))


def _anomaly(run: Timeline, crashes: list[Crash]) -> Anomaly:
    first, terms = crashes[0], run.plan.job.terms
    numbers = [crash.component for crash in crashes if isinstance(crash.component, int)]
    if is_service(first.component):
        who, when = words.component(first.component), ""
    else:
        who = words.replicas(numbers, terms.replica) if run.plan.job.replicas > 1 else terms.sole_replica
        when = "" if first.step else " at start-up"
    # A crash's cause is the job's own error, as in "KeyError in train.py:7: 'model'".
    line = re.match(r"\w+ in (\S+?:\d+)", first.cause)
    facts = {"when": f" at step {first.step}" if first.step else when, "error": first.cause}
    return Anomaly("crash", first.t, who=who, line=line[1] if line else "", facts=facts)
