"""Whether an invocation is meant to run chaos tests, for as long as collection has not shown it."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

import pytest

from trainquake.scenario.profile_search import KEY, profiles_for

#: pytest's options with which it runs no test.
_ONLY_LOOKING = (
    *("collectonly", "help", "version", "markers", "showfixtures", "show_fixtures_per_test"),
    *("setuponly", "setupplan", "cacheshow"),
)


def is_only_looking(config: pytest.Config) -> bool:
    return any(getattr(config.known_args_namespace, name, None) for name in _ONLY_LOOKING)


def reports_folder(config: pytest.Config) -> Path:
    """`--chaos-out` is read here, since pytest gives up on all options if one of them is wrong."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--chaos-out", nargs="?")
    out = parser.parse_known_args(_arguments(config))[0].chaos_out
    return config.invocation_params.dir / out if out else config.rootpath / "reports"


def excludes_chaos_tests(config: pytest.Config) -> bool:
    marks = " ".join(config.known_args_namespace.markexpr.split())
    return "not chaos" in marks.split(" and ") and not re.search(r"\bor\b|\(", marks)


def is_set_up_for_chaos(config: pytest.Config) -> bool:
    """Whether it has one of our options, or a path that has a profile."""
    if any(word.startswith("--chaos-") for word in _arguments(config)):
        return True
    try:
        return any(any(profiles_for(path, config.rootpath, config.getini(KEY))) for path in targets(config))
    except (ValueError, TypeError):
        return True


def targets(config: pytest.Config) -> list[Path]:
    """The files and folders that pytest was asked to collect."""
    here = config.invocation_params.dir
    words = config.args or config.known_args_namespace.file_or_dir
    return [Path(os.path.abspath(here / word.partition("::")[0])) for word in words] or [here]


def may_hold_chaos_tests(path: Path, root: Path) -> bool:
    """False only if it has Python files, and neither they nor a conftest.py above them name the fixture."""
    above = (folder / "conftest.py" for folder in path.parents if folder.is_relative_to(root))
    return not any(python_files(path)) or mentions("chaos", python_files(path)) or mentions("chaos", above)


def mentions(word: str, files: Iterable[Path]) -> bool:
    for file in files:
        with contextlib.suppress(OSError):
            if file.is_file() and re.search(rf"\b{word}\b".encode(), file.read_bytes()):
                return True
    return False


def python_files(path: Path) -> Iterator[Path]:
    if os.path.isfile(path):
        yield path
    for folder, inner, names in os.walk(path):
        inner[:] = [
            name
            for name in inner
            if not name.startswith(".") and not os.path.exists(os.path.join(folder, name, "pyvenv.cfg"))
        ]
        yield from (Path(folder, name) for name in names if name.endswith(".py"))


def _arguments(config: pytest.Config) -> list[str]:
    added = [*config.getini("addopts"), *shlex.split(os.environ.get("PYTEST_ADDOPTS", ""))]
    return [*added, *map(str, config.invocation_params.args)]
