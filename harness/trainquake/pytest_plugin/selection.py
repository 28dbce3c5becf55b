"""The chaos tests that were selected, each with its project. xdist's workers pass that on in a file."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest

from trainquake.pytest_plugin.profiles import ProfileChoice, choose_profile, describe_project

#: The plain form of each test's `TestRecord`, by its id.
Selection = dict[str, dict[str, Any]]
_PROJECTS = pytest.StashKey[dict[ProfileChoice, Any]]()


def uses_our_fixture(item: pytest.Item) -> bool:
    # Another project may have a fixture of the same name.
    definitions = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {}).get("chaos", ())
    if not definitions or definitions[0].func.__module__ != __package__:
        return False
    return len(definitions) == 1 or "chaos" in definitions[-1].argnames


def folder_name(item: pytest.Item, choice: ProfileChoice) -> str:
    """Of the test's first run. It is the same from night to night, and `compare` groups runs by it."""
    from trainquake.history.folders import file_name

    return file_name(f"{choice.sub_project}.{item.path.stem}.{item.name}")


def select(items: Iterable[pytest.Item]) -> Selection:
    selection = {}
    for item in items:
        choice, projects = choose_profile(item.config, item.path), item.config.stash.setdefault(_PROJECTS, {})
        if choice not in projects:
            projects[choice] = dataclasses.asdict(describe_project(item.config, choice))
        selection[item.nodeid] = {"project": projects[choice], "folder": folder_name(item, choice)}
    return selection


def leave_for_the_controller(selection: Selection, folder: Path, worker: str) -> None:
    # If it cannot be written, no report can, and the controller says so.
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        _file(folder, worker).write_text(json.dumps(selection))


def take_from_worker(folder: Path, worker: str) -> Selection:
    try:
        selection: Selection = json.loads(_file(folder, worker).read_text())
    except (OSError, ValueError):
        return {}
    _file(folder, worker).unlink()
    return selection


def _file(folder: Path, worker: str) -> Path:
    return folder / f".selected-by-{worker}.json"
