"""Finds each run a folder of its own."""

from __future__ import annotations

import itertools
import os
import re
import time
from pathlib import Path

from trainquake.errors import BadInput
from trainquake.history.store import LOGS

REPORTS = "reports"


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII).strip("-.")[:120] or "run"


def timestamp() -> str:
    return time.strftime("%Y%m%d-%H%M%S")


def new_folder(parent: Path, name: str) -> Path:
    """`parent/name`, or `name-2` and so on if that is taken."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            folder = parent / (name if number == 1 else f"{name}-{number}")
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            return folder.absolute()
    except OSError as error:
        raise BadInput(f"no folder can be made there: {error.strerror}", str(parent)) from None
    raise AssertionError


def claim(out: str | os.PathLike[str] | None, name: str) -> Path:
    """An empty folder for a run. One that holds anything is refused, never overwritten."""
    folder = (
        new_folder(Path(REPORTS), f"{file_name(name)}-{timestamp()}") if out is None else Path(out).absolute()
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise FileExistsError
        # Of two runs that race for one folder, only one gets to make this.
        (folder / LOGS).mkdir()
    except FileExistsError:
        problem = "is not empty, and a run never overwrites anything" if folder.is_dir() else "is a file"
        raise BadInput(f"{problem}; choose a new folder", str(out)) from None
    except OSError as error:
        raise BadInput(f"cannot be used as a run folder: {error.strerror}", str(out)) from None
    return folder
