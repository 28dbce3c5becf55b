"""A check is a pure function from a run's timeline to a finding."""

from __future__ import annotations

import traceback
from collections.abc import Callable

from trainquake.checks import (
    blast_radius,
    data_accounting,
    exact_replay,
    faults_landed,
    loss_parity,
    peer_heal,
    quorum_continuity,
    recovery_time,
    replica_agreement,
    resume_parity,
)
from trainquake.checks.finding import Finding, finding
from trainquake.history.timeline import Timeline

CHECKS: dict[str, Callable[[Timeline], Finding]] = {
    "faults-landed": faults_landed.check,
    "quorum-continuity": quorum_continuity.check,
    "recovery-time": recovery_time.check,
    "loss-parity": loss_parity.check,
    "replica-agreement": replica_agreement.check,
    "blast-radius": blast_radius.check,
    "peer-heal": peer_heal.check,
    "data-accounting": data_accounting.check,
    "exact-replay": exact_replay.check,
    "resume-parity": resume_parity.check,
}
#: The part of a check that `expect.skip` cannot leave out. It gives a failure, or None.
_NEVER_SKIPPED: dict[str, Callable[[Timeline], Finding | None]] = {
    "loss-parity": loss_parity.weights_not_finite,
    "quorum-continuity": quorum_continuity.replicas_left_out,
}


def run_check(name: str, run: Timeline) -> Finding:
    found = _guarded(name, run)
    found.name = name
    return found


def _guarded(name: str, run: Timeline) -> Finding:
    skipped = name in run.plan.expect.skip
    if not skipped and not run.lineage.commits and run.gaps:
        return finding("inconclusive", run.gaps[0], run.gaps[1:])
    try:
        found = finding("skipped", "left out by expect.skip") if skipped else CHECKS[name](run)
        if found.verdict != "fail" and name in _NEVER_SKIPPED and run.lineage.commits:
            found = _NEVER_SKIPPED[name](run) or found
    except Exception as error:
        return finding("inconclusive", f"the check crashed: {error!r}", traceback.format_exc().splitlines())
    if run.records.damage and found.verdict in ("fail", "inconclusive"):
        return finding("inconclusive", run.records.damage, run.gaps[1:])
    # What was seen to go wrong did go wrong. But what is missing could hide anything.
    if run.gaps and found.verdict == "pass":
        evidence = [*run.gaps[1:], f"As far as the history goes: {found.summary}", *found.evidence]
        return finding("inconclusive", run.gaps[0], evidence, **found.figures)
    return found
