"""What the `chaos` fixture gives a test."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import pytest

from trainquake.controller.progress import Lines
from trainquake.controller.secrets import Redactor
from trainquake.errors import BadInput, Unsupported
from trainquake.explore.resume.explorer import Explorer
from trainquake.explore.resume.options import DEFAULT_BUDGET, ResumeOptions
from trainquake.history import folders
from trainquake.pytest_plugin.profiles import choose_profile, overriding_key
from trainquake.pytest_plugin.resuming import ResumeReport
from trainquake.pytest_plugin.selection import folder_name
from trainquake.report.invocation import JudgedRun
from trainquake.runs.run import Run
from trainquake.runs.running import carry_out, prepare
from trainquake.scenario.faults import Fault
from trainquake.scenario.loading import load_profile, load_scenario, with_settings
from trainquake.scenario.models import Expect, Job, Profile, Scenario, Timeouts
from trainquake.scenario.timeouts import resolve_timeouts
from trainquake.scenario.values import parse_budget

_MARKER_KEYS = {"chaos": ("seed", "time_scale"), "chaos_expect": ("fail", "inconclusive")}


class Chaos:
    """The `chaos` fixture.

    Attributes:
        profile: Where jobs run, with the defaults and budgets that go with the place.
    """

    def __init__(self, item: pytest.Item, folder: Path) -> None:
        self._item = item
        self._config = item.config
        self._folder = folder
        self._label: str = item.config.getoption("chaos_label")
        self._runs: list[Run] = []
        self._resumes: list[ResumeReport] = []
        self._accounted = 0
        self._resumes_accounted = 0
        self._unfit = ""
        self._choice = choose_profile(item.config, item.path)
        self.profile: Profile = self._choice.load()

    @property
    def timeouts(self) -> Timeouts:
        """The profile's timeouts in seconds, defaults filled in. Size lasting faults by these."""
        return Timeouts(**resolve_timeouts(self.profile.job))

    def run(
        self,
        job: Job | Scenario | str | os.PathLike[str] | None = None,
        *faults: Fault | dict[str, Any],
        expect: Expect | None = None,
        seed: int | None = None,
        time_scale: float | None = None,
    ) -> Run:
        """Run a job under faults, and return the judged run. Paths are relative to the test's file.

        Args:
            job: A `Job`, a whole `Scenario`, a scenario's path, or the name of a ready one.
            faults: Faults to add, such as `Kill(...)`.
            expect: Budgets that replace the scenario's and the profile's.
            seed: Replaces the scenario's seed.
            time_scale: Divides the times in the fault schedule, and the job's duration.
        """
        __tracebackhide__ = True
        option, marked = self._config.getoption, self._marker("chaos")
        seed = _first(option("chaos_seed"), seed, marked.get("seed"))
        time_scale = _first(option("chaos_time_scale"), time_scale, marked.get("time_scale"), 1.0)
        assert time_scale is not None
        try:
            scenario = with_settings(self._scenario(job, faults, expect), option("chaos_set"))
            plan = prepare(
                scenario,
                self.profile,
                seed=seed,
                time_scale=time_scale,
                repeat=self._repeat(),
                label=self._label,
            )
        except Unsupported as error:
            # Without the test's own file, so that the tests with one reason can be counted together.
            self.skip(str(error).replace(f"{self._item.path}: ", ""))
        except BadInput as error:
            raise error.with_traceback(None) from None
        checks = [each for each in plan.plugins.checks if self._applies(Path(each.file), scenario)]
        plan = plan.model_copy(update={"plugins": plan.plugins.model_copy(update={"checks": checks})})
        run = carry_out(plan, self._new_folder(), Lines(print))
        ending = run.timeline.records.ending
        if ending and ending.code.startswith("refused:") and run.verdict != "fail":
            self.skip(ending.detail)
        self._runs.append(run)
        return run

    def resume(
        self,
        command: str | Sequence[str],
        *,
        strict: bool = False,
        budget: float | str = DEFAULT_BUDGET,
        quick: bool = False,
        restart_args: str | Sequence[str] = (),
        ranks: str | int | Sequence[int] = (),
        steps: int | None = None,
        cluster: Profile | str | os.PathLike[str] | None = None,
    ) -> ResumeReport:
        """Do what `trainquake resume` does. The test fails unless the job passes, or it asserts a failure.

        Args:
            command: What starts the job, in the test's folder. It saves under `{run_dir}`, or in `{bucket}`.
            strict: Whether what only a power loss or a damaged checkpoint shows is a failure too.
            budget: It stops after this long, and reports what it has.
            quick: Whether to make only one try of each kind.
            restart_args: Added to the command at a restart that has a checkpoint.
            ranks: What `{ranks}` stands for, and then the other numbers to resume on, as in `[2, 1, 4]`.
            steps: Where to stop a job that is too long.
            cluster: Where it runs: a profile's path, or `chaos.profile`. The default is this machine.
        """
        __tracebackhide__ = True
        words = shlex.split(command) if isinstance(command, str) else list(map(os.fspath, command))
        here = self._item.path.parent
        options = ResumeOptions(
            budget=parse_budget(budget),
            strict=strict,
            quick=quick,
            restart_args=restart_args,
            ranks=ranks,
            steps=steps,
            profile=cluster if isinstance(cluster, Profile) else load_profile(cluster and here / cluster),
            label=self._label,
        )
        try:
            explorer = Explorer(words, here, options, print)
        except Unsupported as error:
            self.skip(str(error))
        folder = self._new_folder()
        self._resumes.append(ResumeReport(folder, explorer.explore(folder)))
        if explorer.was_interrupted:
            raise KeyboardInterrupt
        return self._resumes[-1]

    def skip(self, reason: str) -> NoReturn:
        """Skip a test that does not fit the profile. Unlike with `pytest.skip`, pytest fails if none does.

        Args:
            reason: Why it does not fit.
        """
        __tracebackhide__ = True
        self._unfit = Redactor(self.profile.job.env).text(reason)
        pytest.skip(self._unfit)

    def _new_folder(self) -> Path:
        return folders.new_folder(self._folder, folder_name(self._item, self._choice))

    def _applies(self, file: Path, scenario: Scenario) -> bool:
        """A check in a conftest.py or in a file of tests has the scope that a fixture there would have."""
        test = self._item.path.resolve()
        if file in [path.resolve() for path in scenario.plugin_files]:
            return True
        if file.name == "conftest.py":
            return test.is_relative_to(file.parent)
        return file == test or not any(map(file.match, self._config.getini("python_files")))

    def _scenario(
        self, job: Any, faults: tuple[Fault | dict[str, Any], ...], expect: Expect | None
    ) -> Scenario:
        if isinstance(job, Fault) or (isinstance(job, dict) and "kind" in job):
            faults, job = (job, *faults), None
        if isinstance(job, str | os.PathLike):
            beside = self._item.path.parent / job
            job = load_scenario(beside if beside.is_file() else job)
        if not isinstance(job, Scenario):
            job = Scenario(job=job or Job())
        fields = {"name": self._item.name, "source": self._item.path, **job.given()}
        fields["faults"] = [*job.faults, *faults]
        if expect is not None:
            fields["expect"] = Scenario(expect=expect).expect.over(job.expect)
        return Scenario(**fields)

    def _repeat(self) -> str:
        path = os.path.relpath(self._item.path, self._config.invocation_params.dir)
        words = ["pytest", f"{path}::{self._item.nodeid.partition('::')[2]}"]
        for name in ("backend", "cluster", "seed", "time_scale", "set"):
            value = self._config.getoption(f"chaos_{name}")
            if name == "cluster" and not (value or self._choice.backend):
                value = overriding_key(self._config)
            for each in value if isinstance(value, list) else [value] * (value is not None):
                words.append(f"--chaos-{name.replace('_', '-')}={each}")
        return shlex.join(words)

    def _marker(self, name: str) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for marker in self._item.iter_markers(name):
            if marker.args or marker.kwargs.keys() - set(_MARKER_KEYS[name]):
                raise BadInput(
                    f"takes only the keywords {' and '.join(_MARKER_KEYS[name])}", f"@pytest.mark.{name}"
                )
            settings = {**marker.kwargs, **settings}
        return settings

    def _fail_unless_declared(self, late: bool = False) -> None:
        """Fail the test for each check that did not pass, unless it declared that outcome."""
        __tracebackhide__ = True
        runs, self._accounted = self._runs[self._accounted :], len(self._runs)
        resumes, self._resumes_accounted = self._resumes[self._resumes_accounted :], len(self._resumes)
        for resume in resumes:
            if not resume._declared:
                resume.assert_passed()
        expected = self._marker("chaos_expect")
        if expected and not late and not self._runs:
            pytest.fail("the test is marked chaos_expect, but it made no run", pytrace=False)
        for run in runs:
            for verdict, declare in (("fail", run.assert_fails), ("inconclusive", run.assert_inconclusive)):
                names = expected.get(verdict, [])
                for name in [names] if isinstance(names, str) else names:
                    declare(name)
            if undeclared := [check for check in run.not_passed() if check.name not in run.declared]:
                headline = undeclared[0].summary if run.declared else ""
                raise AssertionError(run.diagnosis(undeclared, headline))

    def _excuse(self) -> None:
        """The test has failed already, so its runs so far need no second failure."""
        self._accounted, self._resumes_accounted = len(self._runs), len(self._resumes)

    def _note_failure(self, message: str) -> None:
        """A run's own reports must not say PASS if its test has failed, and no other run says why."""
        if not any(check.name not in run.declared for run in self._runs for check in run.not_passed()):
            for run in self._runs:
                if run.verdict == "pass":
                    run.note_test_failure(message)

    def _judged(self) -> dict[str, Any]:
        """Its fields of the test's `TestRecord`, as plain data."""
        runs = [JudgedRun(run.folder.name, run.result, sorted(run.declared)) for run in self._runs]
        resumes = [resume._judged() for resume in self._resumes]
        return {
            "runs": msgspec.to_builtins(runs),
            "resumes": msgspec.to_builtins(resumes),
            "unfit": self._unfit,
        }


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
