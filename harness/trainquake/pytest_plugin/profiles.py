"""Which profile a test uses, and what that profile trains."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from trainquake.errors import BadInput
from trainquake.scenario.profile_search import KEY, profiles_for

if TYPE_CHECKING:
    from trainquake.report.invocation import Project
    from trainquake.scenario.models import Profile

#: The latest file of tests that had each module name.
_COLLECTED = pytest.StashKey[dict[str, Path]]()


@dataclass(frozen=True)
class ProfileChoice:
    file: Path | None = None
    backend: str | None = None
    #: The path of the test's sub-project from pytest's root folder. Empty for the root project.
    sub_project: str = ""
    #: A profile of the same tests that this choice overrides.
    overridden: Path | None = None
    #: Why there is no telling.
    problem: str = ""

    def load(self) -> Profile:
        from trainquake.scenario.loading import load_profile

        if self.problem:
            raise BadInput(self.problem)
        return load_profile(self.file, self.backend)


def choose_profile(config: pytest.Config, test: Path) -> ProfileChoice:
    named, backend = config.getoption("chaos_cluster"), config.getoption("chaos_backend")
    given = config.invocation_params.dir / named if named else None
    if given is None and backend is None:
        given = overriding_key(config)
    try:
        found = list(profiles_for(test.parent, config.rootpath, config.getini(KEY)))
    except ValueError as error:
        return ProfileChoice(given, backend, problem="" if given or backend else str(error))
    if not found:
        return ProfileChoice(given, backend)
    nearest, home = found[0]
    chosen = given if given or backend else nearest
    others = (
        file for file, folder in found if folder == home and not (chosen and _is_same_file(file, chosen))
    )
    sub_project = str(home.relative_to(config.rootpath)) if config.rootpath in home.parents else ""
    return ProfileChoice(chosen, backend, sub_project, next(others, None))


def overriding_key(config: pytest.Config) -> Path | None:
    """The profile of `-o chaos_cluster=FILE`, which is as explicit as `--chaos-cluster`."""
    overrides = config.getoption("override_ini") or ()
    if any(setting.startswith(f"{KEY}=") for setting in overrides) and config.getini(KEY):
        return config.rootpath / str(config.getini(KEY))
    return None


def _is_same_file(one: Path, other: Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def describe_project(config: pytest.Config, choice: ProfileChoice) -> Project:
    from trainquake.controller.secrets import Redactor
    from trainquake.report.invocation import Project
    from trainquake.report.text import describe_trainer
    from trainquake.scenario.loading import with_settings
    from trainquake.scenario.models import Scenario
    from trainquake.scenario.workloads import DEFAULT_WORKLOAD

    def shown(path: Path) -> str:
        return os.path.relpath(path, config.rootpath) if path.is_relative_to(config.rootpath) else str(path)

    name = shown(choice.file) if choice.file else "none"
    if choice.backend and not choice.file:
        name += f" (--chaos-backend {choice.backend})"
    if choice.overridden:
        name += f", in place of {shown(choice.overridden)}"
    replacing = [
        setting
        for setting in config.getoption("chaos_set")
        if setting.partition("=")[0].strip() in ("job.command", "job.workload")
    ]
    try:
        profile = choice.load()
        job = with_settings(Scenario(), replacing).job if replacing else profile.job
    except BadInput as error:
        return Project(name, f"not known: {Redactor({}).text(str(error))}")
    command = list(job.command or ())
    command = Redactor(profile.backend_config.env | profile.job.env, [command]).data(command)
    return Project(name, describe_trainer(command, job.workload or DEFAULT_WORKLOAD), bool(command))


def make_way_for(module: pytest.Module) -> None:
    """`trainquake init` gives each sub-project files of the same names, and Python imports a name once."""
    name, collected = module.path.stem, module.config.stash.setdefault(_COLLECTED, {})
    earlier, collected[name] = collected.get(name), module.path
    if earlier is None or getattr(sys.modules.get(name), "__file__", None) != str(earlier):
        return
    if len({choose_profile(module.config, path).sub_project for path in (earlier, module.path)}) > 1:
        del sys.modules[name]
