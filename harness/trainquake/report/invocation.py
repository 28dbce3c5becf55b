"""What the reports of a whole pytest invocation are made from."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from trainquake.checks.result import Result


class JudgedRun(msgspec.Struct):
    #: Relative to the invocation's folder.
    folder: str
    result: Result
    #: The checks that the test expected not to pass.
    declared: list[str]


class TestRecord(msgspec.Struct):
    name: str
    #: As pytest has it: passed, failed, skipped or xfailed.
    outcome: str = "passed"
    message: str = ""
    runs: list[JudgedRun] = []


def verdict_of(tests: Sequence[TestRecord], interrupted: bool) -> str:
    outcomes = {test.outcome for test in tests}
    if "failed" in outcomes:
        return "fail"
    return "pass" if outcomes & {"passed", "xfailed"} and not interrupted else "inconclusive"
