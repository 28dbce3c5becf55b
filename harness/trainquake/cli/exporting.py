"""`trainquake export`."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Annotated

import typer

from trainquake.cli.options import say
from trainquake.errors import BadInput
from trainquake.history import folders, store
from trainquake.report.shareable import shareable_files
from trainquake.words import counted


def export(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or a folder that has some.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the copy.")],
) -> None:
    """Copy the reports, histories and logs for an upload, without any file that a job wrote."""
    if not folder.is_dir():
        raise BadInput("is not a folder", str(folder))
    files = list(shareable_files(folder))
    target = folders.claim(out, "export")
    (target / store.LOGS).rmdir()
    for path in files:
        copy = target / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    say(f"copied {counted(len(files), 'file')} to {target}")
