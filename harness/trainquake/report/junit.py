"""JUnit XML: a suite for each run, and a case for each check."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from xml.etree import ElementTree

from junit_xml import TestCase, TestSuite

from trainquake.checks.result import Result
from trainquake.report.invocation import TestRecord
from trainquake.report.text import describe_metric, printable

FILE = "junit.xml"


def for_run(result: Result) -> str:
    return document([_suite(result.name, result, ())])


def for_invocation(tests: Iterable[TestRecord]) -> str:
    suites = []
    for test in tests:
        own = []
        for number, run in enumerate(test.runs, 1):
            name = test.name + (f" (run {number})" if len(test.runs) > 1 else "")
            # pytest has accepted whatever an expected failure found.
            declared = (
                [check.name for check in run.result.checks] if test.outcome == "xfailed" else run.declared
            )
            own.append(_suite(name, run.result, declared))
        red = any(case.is_failure() or case.is_error() for suite in own for case in suite.test_cases)
        # A test can also fail, or be skipped, for a reason that no check knows of.
        if test.outcome == "skipped" or (test.outcome == "failed" and not red):
            case = TestCase("test", printable(test.name))
            add = case.add_skipped_info if test.outcome == "skipped" else case.add_failure_info
            add(printable(test.message.partition("\n")[0]) or test.outcome, printable(test.message))
            own = own or [TestSuite(printable(test.name), [])]
            own[-1].test_cases.append(case)
        suites += own
    return document(suites)


def _suite(name: str, result: Result, declared: Collection[str]) -> TestSuite:
    cases = []
    named = "".join(f" (known defect {each.name}: {each.workaround})" for each in result.known_defects)
    for check in result.checks:
        summary = printable(check.summary)
        evidence = printable("\n".join([check.summary, *check.evidence]))
        details = printable(
            "\n".join(
                [
                    evidence,
                    *result.log_tail,
                    *result.diagnosis,
                    f"repeat: {result.repeat}" * bool(result.repeat),
                ]
            )
        )
        case = TestCase(check.name, printable(name), result.seconds / len(result.checks))
        if check.verdict == "pass":
            case.stdout = evidence
        elif check.verdict == "skipped":
            case.add_skipped_info(summary)
        elif check.name in declared:
            case.add_skipped_info(f"{check.verdict}, as the test expects: {summary}")
        elif check.verdict == "fail":
            case.add_failure_info(summary + named, details, "fail")
        else:
            case.add_error_info(summary + named, details, "inconclusive")
        cases.append(case)
    properties: dict[str, object] = {
        "verdict": result.verdict,
        "seed": result.seed,
        "time_scale": result.time_scale,
    }
    if result.device:
        properties |= {"device": result.device, "process_group": printable(result.process_group)}
    properties |= {
        printable(f"metric.{name}"): describe_metric(each) for name, each in result.metrics.items()
    }
    properties |= {"plugins": printable(", ".join(result.plugins))} if result.plugins else {}
    return TestSuite(printable(name), cases, properties=properties)


def document(suites: list[TestSuite]) -> str:
    root = ElementTree.Element("testsuites")
    root.extend(suite.build_xml_doc() for suite in suites)
    for total in ("tests", "failures", "errors"):
        root.set(total, str(sum(int(suite.attrib[total]) for suite in root)))
    # The schema that CI servers use has no `disabled`, and allows three decimals.
    for element in root.iter():
        element.attrib.pop("disabled", None)
        if "time" in element.attrib:
            element.set("time", f"{float(element.attrib['time']):.3f}")
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
