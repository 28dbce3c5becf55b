"""JUnit XML: a suite for each run, and a case for each check."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from xml.etree import ElementTree

from junit_xml import TestCase, TestSuite

from trainquake.judge.result import Result
from trainquake.report.invocation import Invocation, JudgedResume, TestRecord
from trainquake.report.text import describe_metric, describe_trainer, printable, what_was_tested

FILE = "junit.xml"


def for_run(result: Result) -> str:
    return document([_suite(result.name, result, ())])


def for_invocation(invocation: Invocation) -> str:
    suites = [suite for test in invocation.tests for suite in _suites_of(test)]
    if doubts := invocation.doubts:
        case = TestCase("the whole", "pytest")
        case.add_error_info(printable(invocation.summary), printable("\n".join(doubts)), "inconclusive")
        suites.append(TestSuite("pytest", [case]))
    return document(suites)


def _suites_of(test: TestRecord) -> list[TestSuite]:
    def name(kind: str, number: int) -> str:
        is_alone = len(test.runs) + len(test.resumes) == 1
        return test.name if is_alone else f"{test.name} ({kind} {number})"

    # pytest has accepted whatever an expected failure found.
    is_xfail = test.outcome == "xfailed"
    suites = []
    for number, run in enumerate(test.runs, 1):
        declared = [check.name for check in run.result.checks] if is_xfail else run.declared
        suites.append(_suite(name("run", number), run.result, declared))
    for number, resume in enumerate(test.resumes, 1):
        suites.append(_resume_suite(name("resume", number), resume, resume.declared or is_xfail))
    is_red = any(case.is_failure() or case.is_error() for suite in suites for case in suite.test_cases)
    # A test can also end in a way that none of its jobs shows.
    case = TestCase("test", printable(test.name))
    if test.outcome == "failed":
        if is_red:
            return suites
        case.add_failure_info(printable(test.headline) or "failed", printable(test.message))
    elif test.outcome in ("passed", "xfailed") and suites:
        return suites
    elif test.outcome != "passed":
        case.add_skipped_info(printable(test.headline) or test.outcome, printable(test.message))
    if not suites:
        properties = (
            {"profile": test.project.profile, "trainer": test.project.trainer} if test.project else {}
        )
        suites.append(TestSuite(printable(test.name), [], properties=_printable(properties)))
    suites[-1].test_cases.append(case)
    return suites


def _resume_suite(name: str, resume: JudgedResume, is_declared: bool) -> TestSuite:
    case = TestCase("resume", printable(name), resume.seconds)
    summary, details = printable(resume.summary), printable(resume.details)
    if resume.verdict == "pass":
        case.stdout = details
    elif is_declared:
        case.add_skipped_info(f"{resume.verdict}, as the test expects: {summary}")
    elif resume.verdict == "fail":
        case.add_failure_info(summary, details, "fail")
    else:
        case.add_error_info(summary, details, "inconclusive")
    properties = {"verdict": resume.verdict, "trainer": describe_trainer(resume.command)}
    return TestSuite(printable(name), [case], properties=_printable(properties))


def _printable(properties: Mapping[str, str]) -> dict[str, str]:
    return {name: printable(value) for name, value in properties.items()}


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
        **_printable(what_was_tested(result)),
    }
    if result.verdict == "pass" and result.faults:
        properties["proof"] = printable(str(result.proof))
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
