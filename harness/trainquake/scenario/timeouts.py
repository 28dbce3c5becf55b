"""The timeouts that a job leaves out, each derived from those that it has to outlast."""

from __future__ import annotations

from trainquake.scenario.models import Job
from trainquake.scenario.values import LONGEST
from trainquake.scenario.workloads import WORKLOADS, workload_named

#: torchft's own defaults.
TORCHFTS = {"heartbeat": 5.0, "join": 60.0, "collective": 60.0}
#: Monarch gives up a lost host after this many times its patience: 1 to notice, and 1.5 to try it again.
PATIENCES_FOR_A_LOST_HOST = 2.5


def resolve_timeouts(job: Job) -> dict[str, float]:
    given = job.timeouts.model_dump(exclude_none=True)
    # A workload that is slow to start or to step would fail the quickest defaults.
    pace = workload_named(job.workload).pace if job.workload in WORKLOADS else 1
    collective = given.get("collective", 2.0 * pace)
    defaults = {
        "heartbeat": min(pace, 3.0),
        "join": collective + 0.5,
        "start": job.terms.start_timeout * pace,
        "run": (job.duration or 0) + 3600,
    }
    if job.is_launcher:
        defaults |= {name: TORCHFTS[name] for name in ("heartbeat", "join")}
    if job.takes("collective_timeout"):
        defaults["collective"] = collective
    timeouts = defaults | given
    # torchft's variables would override a user's own code, so a command gets only what was asked for.
    if job.command is not None:
        return timeouts
    waits = [60.0 * pace, 4 * timeouts["join"], 2 * job.restart_delay]
    if job.restart_policy.uses_monarch:
        # Too few survivors wait until Monarch has given up a lost host, and then for a cold start.
        waits.append((PATIENCES_FOR_A_LOST_HOST + 1) * monarch_patience(job, timeouts))
    return {"collective": collective, "quorum": max(waits)} | timeouts


def monarch_patience(job: Job, timeouts: dict[str, float]) -> float:
    """Monarch has to sit out a cut that makes torchft drop a replica, and TCP's back-off after it."""
    if "patience" in job.monarch.model_fields_set:
        return job.monarch.patience
    return min(LONGEST, max(job.monarch.patience, 3 * timeouts["join"], 4 * timeouts["heartbeat"]))
