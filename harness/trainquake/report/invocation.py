"""What the reports of a whole pytest invocation are made from, and its verdict."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from trainquake.history.events import FORMAT
from trainquake.judge.result import Result
from trainquake.judge.verdict import RunVerdict
from trainquake.report.text import describe_trainer
from trainquake.words import counted

FILE = "invocation.json"
_MOST_REASONS = 5


@dataclass(frozen=True)
class Project:
    """The tests that share a profile."""

    profile: str
    #: What those tests run that name no trainer themselves.
    trainer: str
    has_command: bool = False


class JudgedRun(msgspec.Struct):
    #: Relative to the invocation's folder.
    folder: str
    result: Result
    #: The checks that the test expected not to pass.
    declared: list[str]


class JudgedResume(msgspec.Struct, kw_only=True):
    """One call of `chaos.resume`."""

    folder: str
    command: list[str]
    verdict: RunVerdict
    summary: str
    #: Each finding, and what was not reached.
    details: str = ""
    seconds: float = 0.0
    #: Whether the test expected it to fail.
    declared: bool = False


class TestRecord(msgspec.Struct):
    name: str
    #: As pytest has it: passed, failed, skipped or xfailed. Before that, "not run" and then "running".
    outcome: str = "passed"
    message: str = ""
    runs: list[JudgedRun] = []
    resumes: list[JudgedResume] = []
    #: None for a file that could not be collected.
    project: Project | None = None
    #: What its runs' folders are named after.
    folder: str = ""
    #: Why it does not fit the job or the machine, if it was skipped for that.
    unfit: str = ""

    @property
    def folders(self) -> list[str]:
        return [*(run.folder for run in self.runs), *(resume.folder for resume in self.resumes)]

    @property
    def first_folder(self) -> str:
        """It has a number after the name if another test has the same name, as in another class."""
        return min(self.folders, key=lambda name: (len(name), name), default=self.folder)

    @property
    def trainers(self) -> list[tuple[list[str], str]]:
        """The command and the workload of each job that counts towards its outcome."""
        if self.outcome == "skipped":
            return []
        ran = [(run.result.command, run.result.workload) for run in self.runs]
        return ran + [(resume.command, "") for resume in self.resumes]

    @property
    def cause(self) -> str:
        """Of its failure, or of its skip."""
        judged: list[Result | JudgedResume] = [*(run.result for run in self.runs), *self.resumes]
        bad = (job.summary for job in judged if job.verdict != "pass")
        return self.unfit if self.unfit and self.outcome == "skipped" else next(bad, self.message)

    @property
    def headline(self) -> str:
        """One line of the cause. pytest marks those of the error itself with an E."""
        lines = self.cause.splitlines() or [""]
        return next((line[1:].strip() for line in lines if line.startswith("E  ")), lines[0])


class StoredTest(msgspec.Struct, kw_only=True):
    name: str
    #: As in `TestRecord`, or "unfit".
    outcome: str
    cause: str = ""
    folder: str = ""
    #: Those of its further runs.
    other_folders: list[str] = []

    @property
    def folders(self) -> list[str]:
        return [name for name in (self.folder, *self.other_folders) if name]


class StoredInvocation(msgspec.Struct, kw_only=True):
    """What `compare` needs to know beyond the folders of the runs."""

    format: int = FORMAT
    started: str
    verdict: RunVerdict
    stopped: str = ""
    tests: list[StoredTest] = []


class Invocation(msgspec.Struct):
    tests: list[TestRecord]
    command: str = ""
    started: str = ""
    #: Why it has not run all that it was asked to, or not yet.
    stopped: str = ""

    @property
    def verdict(self) -> RunVerdict:
        if any(test.outcome == "failed" for test in self.tests):
            return "fail"
        return "inconclusive" if self.doubts else "pass"

    @property
    def summary(self) -> str:
        outcomes = Counter(test.outcome for test in self.tests)
        parts = [f"{outcomes['failed']} of {counted(len(self.tests), 'test')} failed"] if self.tests else []
        others = ("passed", "skipped", "running", "not run") if self.stopped else ("skipped",)
        parts += [f"{outcomes[name]} {name}" for name in others if outcomes[name]]
        return "; ".join(filter(None, [", ".join(parts), *self.doubts[:1]])).partition("\n")[0]

    @property
    def doubts(self) -> list[str]:
        """Why it is no pass, apart from the tests that failed. The first line is the headline."""
        if self.stopped:
            return [self.stopped]
        if self.untested or any(test.trainers or test.outcome == "failed" for test in self.tests):
            return self.untested
        return ["no test ran a job"]

    @property
    def untested(self) -> list[str]:
        """For each project whose trainer no test fitted, that and the reasons. pytest then fails."""
        lines = []
        for project, tests in self._by_project().items():
            if any(test.outcome in ("running", "not run") for test in tests):
                continue
            reasons = Counter(test.unfit for test in tests if test.unfit and test.outcome == "skipped")
            # A run of a built-in workload says nothing of the profile's command.
            is_tested = any(
                command or not project.has_command for test in tests for command, _ in test.trainers
            )
            if reasons and not is_tested:
                problem = "the trainer was not tested, since no selected test fits it or this machine"
                lines.append(f"{problem} (profile: {project.profile})")
                lines += [
                    f"  {counted(count, 'test')} skipped: {reason}"
                    for reason, count in reasons.most_common(_MOST_REASONS)
                ]
        return lines

    def what_is_tested(self) -> Iterator[str]:
        """Each profile and its trainer, and any other that its tests have run."""
        for project, tests in self._by_project().items():
            ran = dict.fromkeys(describe_trainer(*job) for test in tests for job in test.trainers)
            yield f"profile: {project.profile}"
            if not ran and not project.has_command:
                yield f"trainer: {project.trainer}, unless a test names its own"
            elif project.trainer in ran or not (ran or all(test.outcome == "skipped" for test in tests)):
                yield f"trainer: {project.trainer}"
            elif project.has_command:
                yield f"not run: {project.trainer}"
            yield from (f"trainer: {trainer}" for trainer in ran if trainer != project.trainer)

    def stored(self) -> StoredInvocation:
        tests = [
            StoredTest(
                name=test.name,
                outcome="unfit" if test.unfit and test.outcome == "skipped" else test.outcome,
                cause="" if test.outcome in ("passed", "xfailed") else test.headline,
                folder=test.first_folder,
                other_folders=[folder for folder in test.folders if folder != test.first_folder],
            )
            for test in self.tests
        ]
        return StoredInvocation(started=self.started, verdict=self.verdict, stopped=self.stopped, tests=tests)

    def _by_project(self) -> dict[Project, list[TestRecord]]:
        projects = defaultdict(list)
        for test in self.tests:
            if test.project:
                projects[test.project].append(test)
        return projects
