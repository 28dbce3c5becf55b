"""Sums up all the tries."""

from __future__ import annotations

from collections import Counter

from trainquake.judge.proof import LEVELS
from trainquake.judge.verdict import overall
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
    proofs = [each.proof for each in result.tries if each.proof]
    result.is_exact = bool(proofs) and all(proof.level == "exact" for proof in proofs)
    verdicts = [*(each.verdict for each in result.tries), *(finding.severity for finding in result.findings)]
    result.verdict = overall(
        [*verdicts, "inconclusive" if obstacle or not any(proof.level for proof in proofs) else "pass"]
    )
    result.summary = _summary(result, obstacle)


def _summary(result: ResumeResult, obstacle: str) -> str:
    counts = Counter(each.verdict for each in result.tries)
    made = counts.total() - counts["not reached"]
    tries = counted(made, "try", "tries")
    warnings = [each for each in result.findings if each.severity == "warning"]
    warned = f"; {counted(len(warnings), 'warning')}" if warnings else ""
    if failures := [each.cause for each in result.findings if each.severity == "fail"]:
        how_many = f"{counts['fail']} of {tries} failed" if counts["fail"] else "the job failed with no fault"
        return f"{how_many}, by {counted(len(failures), 'cause')}: {listed(failures[:3])}{warned}"
    if obstacle:
        return obstacle
    for each in (each for each in result.tries if each.verdict == "inconclusive"):
        return f"{counts['inconclusive']} of {tries} could not be judged, such as {each.name}: {each.summary}"
    if counts["not reached"]:
        so_far = f"nothing failed in {tries}{warned}" if made else "no try was made"
        return f"{so_far}, and {counts['not reached']} were not reached; give a longer --budget"
    if result.verdict != "pass":
        return f"in none of {tries} could the job's updates or its data be compared after a resume"
    return f"of {tries}, {_what_was_proved(result)}{warned}"


def _what_was_proved(result: ResumeResult) -> str:
    passed = [each.proof for each in result.tries if each.verdict == "pass"]
    levels = Counter(proof.level if proof else None for proof in passed)
    said = [f"{levels[level]} proved {level}" for level in LEVELS if levels[level]]
    if levels[""]:
        said.append(f"{levels['']} compared only what was loaded")
    if levels[None]:
        said.append(f"{levels[None]} compared no resume")
    if weak := sum(each.verdict == "warning" for each in result.tries):
        said.append(f"{weak} went wrong in a way that only --strict fails")
    # What one try has left out, another may have checked.
    left_out = [proof.left_out for proof in passed if proof]
    by_all = [text for text in left_out[0] if all(text in own for own in left_out)]
    return listed(said) + (f"; not checked: {listed(by_all)}" if by_all else "")
