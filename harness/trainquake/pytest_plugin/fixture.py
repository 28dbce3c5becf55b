"""What the `chaos` fixture gives a test."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Any

import msgspec
import pytest

from trainquake.errors import BadInput, Unsupported
from trainquake.render.invocation import JudgedRun
from trainquake.render.terminal import Lines
from trainquake.runner import folders
from trainquake.runner.outcome import Run
from trainquake.runner.run import carry_out, prepare
from trainquake.scenario.faults import Fault
from trainquake.scenario.loading import load_profile, load_scenario, with_settings
from trainquake.scenario.models import Expect, Job, Profile, Scenario, Timeouts
from trainquake.scenario.timeouts import resolve_timeouts
from trainquake.starter import PROFILE

_MARKER_KEYS = {"chaos": ("seed", "time_scale"), "chaos_expect": ("fail", "inconclusive")}


class Chaos:
    def __init__(self, item: pytest.Item, folder: Path) -> None:
        self._item = item
        self._config = item.config
        self._folder = folder
        self._runs: list[Run] = []
        self._accounted = 0
        named, backend = self._config.getoption("chaos_cluster"), self._config.getoption("chaos_backend")
        cluster = self._config.invocation_params.dir / named if named else None
        if cluster is None and backend is None and (default := self._config.getini("chaos_cluster")):
            cluster = self._config.rootpath / default
        elif cluster is None and backend is None and (self._config.rootpath / PROFILE).is_file():
            cluster = self._config.rootpath / PROFILE
        #: Where jobs run, with the defaults and budgets that go with the place.
        self.profile: Profile = load_profile(cluster, backend)

    @property
    def timeouts(self) -> Timeouts:
        """The profile's timeouts in seconds, defaults filled in. Size lasting faults by these."""
        return Timeouts(**resolve_timeouts(self.profile.job))

    def run(
        self,
        job: Job | Scenario | str | os.PathLike[str] | None = None,
        *faults: Fault,
        expect: Expect | None = None,
        seed: int | None = None,
        time_scale: float | None = None,
    ) -> Run:
        """Run a job, or a whole scenario, under these faults. Paths are relative to the test's file."""
        __tracebackhide__ = True
        option, marked = self._config.getoption, self._marker("chaos")
        seed = _first(option("chaos_seed"), seed, marked.get("seed"))
        time_scale = _first(option("chaos_time_scale"), time_scale, marked.get("time_scale"), 1.0)
        assert time_scale is not None
        try:
            scenario = with_settings(self._scenario(job, faults, expect), option("chaos_set"))
            plan = prepare(scenario, self.profile, seed=seed, time_scale=time_scale, repeat=self._repeat())
        except Unsupported as error:
            pytest.skip(str(error))
        except BadInput as error:
            raise error.with_traceback(None) from None
        folder = folders.new_folder(
            self._folder, folders.file_name(f"{self._item.path.stem}.{self._item.name}")
        )
        self._runs.append(carry_out(plan, folder, Lines(print)))
        return self._runs[-1]

    def _scenario(self, job: Any, faults: tuple[Fault, ...], expect: Expect | None) -> Scenario:
        if isinstance(job, Fault):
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

    def _hold_to_account(self, late: bool = False) -> None:
        """Fail the test for each check that did not pass, unless it declared that outcome."""
        __tracebackhide__ = True
        runs, self._accounted = self._runs[self._accounted :], len(self._runs)
        expected = self._marker("chaos_expect")
        if expected and not late and not self._runs:
            pytest.fail("the test is marked chaos_expect, but it made no run", pytrace=False)
        for run in runs:
            for verdict, declare in (("fail", run.assert_fails), ("inconclusive", run.assert_inconclusive)):
                names = expected.get(verdict, [])
                for name in [names] if isinstance(names, str) else names:
                    declare(name)
            if undeclared := [check for check in run._not_passed() if check.name not in run._declared]:
                headline = undeclared[0].summary if run._declared else ""
                raise AssertionError(run._diagnosis(undeclared, headline))

    def _excuse(self) -> None:
        """The test has failed already, so its runs so far need no second failure."""
        self._accounted = len(self._runs)

    def _judged(self) -> list[Any]:
        return [
            msgspec.to_builtins(JudgedRun(run.folder.name, run._result, sorted(run._declared)))
            for run in self._runs
        ]


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
