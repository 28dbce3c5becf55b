"""Sums up all the tries."""

from __future__ import annotations

from collections import Counter

from trainquake.judge.result import RunVerdict
from trainquake.report.resume import ResumeResult
from trainquake.words import counted, listed, seconds


def conclude(result: ResumeResult, obstacle: str, budget: float) -> None:
    """`obstacle` is what stopped the tries early, if anything did."""
    if unreached := [each.name for each in result.tries if each.verdict == "not reached"]:
        names = "; ".join(unreached[:3]) + "; and so on" * (len(unreached) > 3)
        count = counted(len(unreached), "try", "tries")
        result.not_reached.append(f"{count}, since the budget of {seconds(budget)} was spent: {names}")
    if obstacle and result.tries:
        result.not_reached.append(f"the remaining tries, since {obstacle}")
    result.verdict, result.summary = _verdict(result, obstacle)


def _verdict(result: ResumeResult, obstacle: str) -> tuple[RunVerdict, str]:
    counts = Counter(each.verdict for each in result.tries)
    made = counts.total() - counts["not reached"]
    tries = counted(made, "try", "tries")
    warnings = [each for each in result.findings if each.severity == "warning"]
    warned = f"; {counted(len(warnings), 'warning')}" * bool(warnings)
    if failures := [each.cause for each in result.findings if each.severity == "fail"]:
        how_many = f"{counts['fail']} of {tries} failed" if counts["fail"] else "the job failed with no fault"
        return "fail", f"{how_many}, by {counted(len(failures), 'cause')}: {listed(failures[:3])}{warned}"
    if obstacle:
        return "inconclusive", obstacle
    for each in (each for each in result.tries if each.verdict == "inconclusive"):
        such_as = f"such as {each.name}: {each.summary}"
        return "inconclusive", f"{counts['inconclusive']} of {tries} could not be judged, {such_as}"
    if counts["not reached"]:
        so_far = f"nothing failed in {tries}{warned}" if made else "no try was made"
        return (
            "inconclusive",
            f"{so_far}, and {counts['not reached']} were not reached; give a longer --budget",
        )
    resumed = f"the job resumed{' exactly' * result.is_exact}"
    if weak := counts["warning"]:
        return (
            "pass",
            f"{resumed} in {made - weak} tries, and not in {weak} that only --strict would fail{warned}",
        )
    return "pass", f"{resumed} in all {tries}{warned}"
