"""What a job has written outside its folder: lists it, and removes it after a try."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable

from trainquake.host.guard.rules import Rules
from trainquake.host.protocol.messages import WroteOutside
from trainquake.host.system import scratch
from trainquake.host.system.files import is_inside

_MOST_LISTED = 1000
_CACHE_FOLDER = re.compile(r"/(__pycache__|torchinductor_[^/]*)(/|$)")
_CACHE_VARIABLE = re.compile(
    r".*CACHE.*|HF_HOME|TORCH_HOME|TORCH_EXTENSIONS_DIR|TRITON_HOME|MIOPEN_USER_DB_PATH"
)
_CACHES_AT_HOME = (".cache", ".triton", ".nv", ".config/miopen")


def cache_folders(env: dict[str, str]) -> list[str]:
    """Where compilers, data sets and models are cached, for a job with these variables."""
    home = env.get("HOME") or os.path.expanduser("~")
    folders = [os.path.join(home, name) for name in _CACHES_AT_HOME]
    folders += [
        value for name, value in env.items() if _CACHE_VARIABLE.fullmatch(name) and os.path.isabs(value)
    ]
    return [os.path.realpath(folder) for folder in folders]


def listing(rules: Rules, caches: Iterable[str]) -> WroteOutside:
    """A new folder stands for all that is in it."""

    def tops(names: Iterable[str]) -> list[str]:
        found = {name for name in names if not (_is_cached(name, caches) or _is_trainquakes(name))}
        return sorted(name for name in found if os.path.dirname(name) not in found)[:_MOST_LISTED]

    # A database's journal is diverted too, though there is no older one.
    slots = map(rules.view.slot, tops(filter(os.path.lexists, rules.view.diverted_names())))
    hidden = set(map(os.path.expanduser, rules.settings.hidden))
    copies = {slot.name: slot.location if slot.status() else "" for slot in slots}
    copies = {name: copy for name, copy in copies.items() if copy or name not in hidden}
    return WroteOutside(tops(rules.ownership.created_names()), copies)


def discard(rules: Rules, kept: Iterable[str] | None) -> None:
    """`kept` has the folders of the caches, if those are to stay."""
    names = sorted(name for name in rules.ownership.created_names() if not _is_trainquakes(name))
    names = [name for name in names if kept is None or not _is_cached(name, kept)]
    folders = {name for name in names if os.path.isdir(name) and not os.path.islink(name)}
    for folder in sorted(folders):
        with contextlib.suppress(OSError):
            if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                os.chmod(folder, 0o700)
    for name in reversed(names):
        # A folder stays if another program has put something in it.
        with contextlib.suppress(OSError):
            (os.rmdir if name in folders else os.unlink)(name)


def _is_cached(name: str, caches: Iterable[str]) -> bool:
    return bool(_CACHE_FOLDER.search(name)) or any(is_inside(name, folder) for folder in caches)


def _is_trainquakes(name: str) -> bool:
    """The probe writes in the temporary folders of the agent and of the warm parents."""
    folders = (name[: match.end()] for match in re.finditer(f"/{scratch.PREFIX}[^/]*", name))
    return any(os.path.exists(os.path.join(folder, scratch.LEDGER)) for folder in folders)
