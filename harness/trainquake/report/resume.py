"""What `trainquake resume` found, as its `result.json` stores it, and as text, a page and JUnit XML."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from junit_xml import TestCase, TestSuite

from trainquake.history import store
from trainquake.history.events import FORMAT
from trainquake.judge.facts import DefectResult, OutsideResult
from trainquake.judge.proof import Proof
from trainquake.judge.verdict import RunVerdict
from trainquake.report import html, junit
from trainquake.report.text import printable
from trainquake.words import counted, listed

TryVerdict = Literal["pass", "fail", "warning", "inconclusive", "not reached"]


class ResumeFinding(msgspec.Struct, kw_only=True):
    """One cause, and the first try that showed it."""

    severity: Literal["fail", "warning"]
    check: str
    cause: str
    summary: str
    #: What was done to the job.
    fault: str
    #: The file operation that the fault met, or else the save that the job resumed from; and its line.
    operation: str = ""
    line: str = ""
    #: What differed, or how the job failed.
    evidence: list[str] = []
    advice: str = ""
    known_defects: list[DefectResult] = []
    #: The names of all the tries that showed it.
    tries: list[str] = []
    repeat: str = ""
    #: The variables from which that command reads the job's secrets.
    secrets: list[str] = []
    #: That try's page, from this folder.
    report: str = ""


class TryResult(msgspec.Struct, kw_only=True):
    name: str
    #: "not reached" if there was no time for it, or nothing to aim it at.
    verdict: TryVerdict
    summary: str = ""
    seconds: float = 0.0
    #: Whether it began from a recorded state of the folder, in place of a real crash.
    is_built: bool = False
    #: The try that had the same state, or a kill that failed at the same point, and so stands for this one.
    same_as: str = ""
    #: How much its resume proved. None if the job had no checkpoint to resume from, or did not pass.
    proof: Proof | None = None


class ResumeResult(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    name: str = "resume"
    verdict: RunVerdict
    summary: str
    command: list[str]
    strict: bool
    #: Whether only one try of each kind was made.
    quick: bool = False
    #: What the runs without a fault showed, in sentences.
    learnt: list[str] = []
    deterministic: bool | None = None
    #: Whether the steps after every resume could be held to the bits of the run without a fault.
    is_exact: bool = True
    findings: list[ResumeFinding] = []
    tries: list[TryResult] = []
    not_reached: list[str] = []
    seconds: float = 0.0
    #: The end of the log of a job that could not be tried.
    log_tail: list[str] = []
    #: Of the first run.
    outside: OutsideResult = msgspec.field(default_factory=OutsideResult)


def describe(finding: ResumeFinding) -> Iterator[str]:
    yield f"{finding.severity}: {finding.summary}"
    others = f", and {counted(len(finding.tries) - 1, 'other try', 'other tries')}" * (len(finding.tries) > 1)
    yield f"    shown by:  {finding.fault}{others}"
    if finding.operation:
        yield f"    operation: {finding.operation}" + f", at {finding.line}" * bool(finding.line)
    yield from (f"    also:      {line}" for line in finding.evidence[:5])
    if finding.advice:
        yield f"    to fix it: {finding.advice}"
    yield from (f"    {line}" for defect in finding.known_defects for line in defect.lines())
    yield f"    repeat:    {finding.repeat}"
    if finding.secrets:
        yield f"    first set: {listed(finding.secrets)}, since the scenario holds no secret"


def conclusion(result: ResumeResult) -> Iterator[str]:
    for finding in result.findings:
        yield from describe(finding)
    yield from (f"not reached: {each}" for each in result.not_reached)
    yield from result.outside.lines(are_removed=True)
    yield from result.log_tail
    yield f"{result.verdict.upper()}: {result.summary}"


def write(folder: Path, result: ResumeResult) -> None:
    store.write_json(folder / store.RESULT, result)
    store.write_file(folder / html.FILE, html.render("resume.html", result=result))
    store.write_file(folder / junit.FILE, junit.document([TestSuite(result.name, list(_cases(result)))]))


def _cases(result: ResumeResult) -> Iterator[TestCase]:
    for each in result.tries:
        case, summary = TestCase(printable(each.name), result.name, each.seconds), printable(each.summary)
        lines = (
            line for finding in result.findings if each.name in finding.tries for line in describe(finding)
        )
        details = printable("\n".join(lines))
        if each.verdict == "fail":
            case.add_failure_info(summary, details, "fail")
        elif each.verdict == "inconclusive":
            case.add_error_info(summary, summary, "inconclusive")
        elif each.verdict == "not reached":
            case.add_skipped_info(summary)
        else:
            case.stdout = details or summary
        yield case
    whole = TestCase("the whole", result.name, stdout=printable(result.summary))
    if result.verdict == "inconclusive":
        whole.add_error_info(
            printable(result.summary), printable("\n".join(conclusion(result))), "inconclusive"
        )
    if result.verdict != "fail":
        yield whole
