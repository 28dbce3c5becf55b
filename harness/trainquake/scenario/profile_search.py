"""Finds the profile that a test belongs to. Every pytest imports this, so it needs no other library."""

from __future__ import annotations

import configparser
import os
import stat
import tomllib
from collections.abc import Iterator
from pathlib import Path

#: The tests in this file's folder, and below it, use it.
PROFILE = "chaos-profile.toml"
#: In pytest's configuration, this key names a profile.
KEY = "chaos_cluster"
#: pytest's configuration files in its own order, each with a table that may have the key.
_CONFIGURATIONS = (
    ("pytest.toml", "pytest"),
    (".pytest.toml", "pytest"),
    ("pytest.ini", "pytest"),
    (".pytest.ini", "pytest"),
    ("pyproject.toml", "tool.pytest"),
    ("pyproject.toml", "tool.pytest.ini_options"),
    ("tox.ini", "pytest"),
    ("setup.cfg", "tool:pytest"),
)


def profiles_for(start: Path, root: Path, root_key: str) -> Iterator[tuple[Path, Path]]:
    """Each profile that a test in the folder `start` could use, best first, with the folder that names it.

    `root` is pytest's root folder, and `root_key` the value that pytest has read for it. pytest reads no
    other configuration, so that of a sub-project is read here.
    """
    nearby = list(_upwards(start, root))
    if root not in nearby:
        nearby = [*(folder for folder in nearby if folder not in root.parents), *_upwards(root, root)]
    for folder in nearby:
        if named := root_key if folder == root else _key_in(folder):
            yield folder / named, folder
        # A broken link is a mistake to report, and no reason to test another trainer.
        if os.path.lexists(folder / PROFILE):
            yield folder / PROFILE, folder


def _upwards(start: Path, root: Path) -> Iterator[Path]:
    """Above the root it stays in the repository, and out of folders where anybody can leave a command."""
    for folder in (start, *start.parents):
        if not folder.is_relative_to(root) and _is_public(folder):
            return
        yield folder
        if root not in folder.parents and os.path.lexists(folder / ".git"):
            return


def _is_public(folder: Path) -> bool:
    """As /tmp is."""
    marks = stat.S_ISVTX | stat.S_IWOTH
    return os.path.isdir(folder) and folder.stat().st_mode & marks == marks


def _key_in(folder: Path) -> str:
    for name, table in _CONFIGURATIONS:
        try:
            text = (folder / name).read_text(encoding="utf-8", errors="replace")
        except OSError:
            continue
        if KEY not in text:
            continue
        try:
            value = _from_toml(text, table) if name.endswith(".toml") else _from_ini(text, table)
        except (ValueError, configparser.Error) as error:
            raise ValueError(f"{folder / name} mentions {KEY}, and cannot be read: {error}") from None
        if value:
            return str(value)
    return ""


def _from_toml(text: str, table: str) -> object:
    found: object = tomllib.loads(text)
    for part in (*table.split("."), KEY):
        found = found.get(part) if isinstance(found, dict) else None
    return found


def _from_ini(text: str, section: str) -> object:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    return parser.get(section, KEY, fallback=None)
