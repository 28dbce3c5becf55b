"""Runs one check, under the rule that missing evidence is never a pass."""

from __future__ import annotations

import traceback

import msgspec

from trainquake.history.migration import KEPT_CHECKS
from trainquake.history.timeline import Timeline
from trainquake.host.plugins.registry import IMPORTED, Check
from trainquake.judge.finding import Finding, finding


def run_check(name: str, run: Timeline) -> Finding:
    """For a plug-in's check, this takes what it said when the run was made."""
    plugin = next((each for each in run.plan.plugins.checks if each.name == name), None)
    found = _guarded(_stored(name, plugin.file) if plugin else IMPORTED.checks[name], run)
    found.name, found.plugin = name, plugin.file if plugin else ""
    return found


def _stored(name: str, file: str) -> Check:
    def read(run: Timeline) -> Finding:
        stored = run.plugin_verdicts
        if stored is None or name not in stored.checks:
            why = (stored and stored.problem) or "its verdict is not stored with the run"
            return finding("inconclusive", f"{why}; to run it now, use `trainquake check DIR --plugin FILE`")
        said = stored.checks[name]
        return finding(said.verdict, said.summary, said.evidence)

    return Check(name=name, function=read, file=file)


def _as_stored(name: str, run: Timeline) -> Finding | None:
    """A run of an earlier format lacks the evidence that some checks now need."""
    is_counted = name == "data-accounting" and (
        run.plan.expect.max_repeated,
        run.plan.expect.max_dropped,
    ) != (None, None)
    for stored in run.stored_result.get("checks", ()) if name in KEPT_CHECKS and not is_counted else ():
        if stored.get("name") == name:
            return msgspec.convert(stored, Finding)
    return None


def _guarded(check: Check, run: Timeline) -> Finding:
    skipped = check.name in run.plan.expect.skip
    if not skipped and not run.lineage.commits and run.gaps:
        return finding("inconclusive", run.gaps[0], run.gaps[1:])
    try:
        found: Finding = (
            finding("skipped", "left out by expect.skip")
            if skipped
            else _as_stored(check.name, run) or check.function(run)
        )
        if found.verdict != "fail" and check.never_skipped and run.lineage.commits:
            found = check.never_skipped(run) or found
    except Exception as error:
        return finding("inconclusive", f"the check crashed: {error!r}", traceback.format_exc().splitlines())
    if run.records.damage and found.verdict in ("fail", "inconclusive"):
        return finding("inconclusive", run.records.damage, run.gaps[1:])
    # What was seen to go wrong did go wrong. But what is missing could hide anything.
    if run.gaps and found.verdict == "pass":
        evidence = [*run.gaps[1:], f"As far as the history goes: {found.summary}", *found.evidence]
        return finding("inconclusive", run.gaps[0], evidence, **found.figures)
    return found
