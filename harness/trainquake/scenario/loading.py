"""Reads scenarios and profiles from TOML, and applies `--set`."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainquake.errors import BadInput
from trainquake.scenario.base import field_name
from trainquake.scenario.files import read_text
from trainquake.scenario.migration import migrated
from trainquake.scenario.models import Profile, Scenario
from trainquake.scenario.values import slug
from trainquake.words import suggestion

MAX_BYTES = 1_000_000
MAX_KEY_PARTS = 32
#: tomllib's time and memory grow with the square of a key's parts.
_LONG_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+)""" + f"{{{MAX_KEY_PARTS}}}"
)


def shipped(name: str) -> Path:
    """A wheel carries these files inside the package; a checkout has them at its top."""
    package = Path(__file__).parents[1]
    return (package / "shipped" if (package / "shipped").is_dir() else package.parents[1]) / name


def ready_scenarios() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("faults").glob("*.toml"))}


def load_scenario(source: str | os.PathLike[str]) -> Scenario:
    """Read a scenario, and import the plug-ins that it names. Raises `BadInput` if it has a mistake.

    Args:
        source: The path of a TOML file, or the name of a ready scenario.
    """
    path = _find(os.fspath(source))
    try:
        data = _read_settings(path)
        if any(field_name(key) == "source" for key in data):
            raise BadInput("unknown key; remove it", "source")
        return Scenario(**{"name": path.stem, **migrated(data), "source": path})
    except BadInput as error:
        raise error.inside(path) from None


def load_profile(cluster: str | os.PathLike[str] | None = None, backend: str | None = None) -> Profile:
    """The profile that `--cluster FILE` or `--backend NAME` would give. With neither, the local one.

    Args:
        cluster: The path of a profile's TOML file.
        backend: The name of a backend, to use with its defaults.
    """
    if cluster is not None and backend is not None:
        raise BadInput("give a backend or a cluster profile, not both: a profile names its backend")
    if cluster is None:
        return Profile() if backend is None else Profile(backend=backend)
    try:
        profile = Profile(**_read_settings(Path(cluster)))
    except BadInput as error:
        raise error.inside(cluster) from None
    profile._file = Path(cluster).absolute()
    profile._folder = profile._file.parent
    return profile


def with_settings(scenario: Scenario, settings: Iterable[str]) -> Scenario:
    """A copy with each KEY=VALUE applied, such as `job.replicas=4` or `faults.0.every=1m`."""
    for setting in settings:
        key, equals, text = setting.partition("=")
        try:
            if not equals or not key.strip():
                raise BadInput("write KEY=VALUE, such as job.replicas=4")
            data = scenario.given()
            _assign(data, re.split(r"[.\[\]]+", key.strip().rstrip("]")), text)
            scenario = Scenario(**data)
        except BadInput as error:
            raise error.inside(f"--set {key}") from None
    return scenario


def _assign(data: Any, path: list[str], text: str) -> None:
    if len(path) > MAX_KEY_PARTS:
        raise BadInput(f"has more than the limit of {MAX_KEY_PARTS} parts")
    verbatim = False  # the names of variables are the user's own
    for depth, part in enumerate(path, 1):
        key: Any = part if verbatim else field_name(part)
        if isinstance(data, list):
            if not part.isdecimal() or int(part) >= len(data):
                raise BadInput(f"there is no entry {part}: the list has {len(data)}, counted from 0")
            key = int(part)
        elif not isinstance(data, dict):
            raise BadInput(f"{path[depth - 2]} is not a table")
        if depth == len(path):
            data[key] = text if verbatim else _value(text)
        else:
            data = data[key] if isinstance(data, list) else data.setdefault(key, {})
            verbatim = key == "env"


def _value(text: str) -> Any:
    try:
        return text if _LONG_KEY.search(text) else tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text


def _find(source: str) -> Path:
    ready = ready_scenarios()
    name = slug(source.removesuffix(".toml"))
    if name in ready and not os.path.isfile(source):
        return ready[name]
    if os.path.exists(source):
        return Path(source)
    hint = "" if os.sep in source else f", and no ready scenario of that name; {suggestion(name, ready)}"
    raise BadInput(f"no such file{hint}", source)


def _read_settings(path: Path) -> dict[str, Any]:
    if not (data := read_toml(path)):
        raise BadInput("is empty; start with a [job] table")
    return data


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES)
    if long := _LONG_KEY.search(text):
        line = text.count("\n", 0, long.start()) + 1
        raise BadInput(f"line {line} has a key of more than the limit of {MAX_KEY_PARTS} parts")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise BadInput("is nested too deeply") from None
    except ValueError as error:
        raise BadInput(f"is not valid TOML: {error}{_toml_hint(text, str(error))}") from None


def _toml_hint(text: str, error: str) -> str:
    match = re.search(r"at line (\d+)", error)
    line = text.rstrip("\n").split("\n")[int(match[1]) - 1 if match else -1 :][:1]
    if line and re.search("[\u2018\u2019\u201c\u201d]", line[0]):
        return "; replace the curly quotes with straight ones"
    if line and "\u00a0" in line[0]:
        return "; replace the non-breaking space with a plain one"
    if line and (bare := re.match(r"\s*([\w-]+)\s*=\s*[\w.]", line[0])):
        return f'; text needs quotes, as in {bare[1]} = "..."'
    return ""
