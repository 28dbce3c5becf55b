"""Asks git which commit the trainer is at. It changes nothing in the repository, not even the index."""

from __future__ import annotations

import hashlib
import os
import subprocess
from pathlib import Path

from trainquake.scenario.plan import Plan

#: Seconds that git may take.
_TIMEOUT = 10
#: A hook sets these, and they would lead git to the hook's repository.
_OF_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def trainer_commit(plan: Plan) -> str:
    """Such as "4f1c09ab77de", or "4f1c09ab77de+edits.91be02" if tracked files differ from it.

    Empty if the trainer is in no repository, or there is no git.
    """
    folder = _folder_of_the_trainer(plan)
    commit = _git(folder, "rev-parse", "--verify", "HEAD")
    if not commit:
        return ""
    edits = _git(folder, "diff-index", "--patch", "--full-index", "HEAD", "--")
    suffix = f"+edits.{hashlib.sha256(edits).hexdigest()[:6]}" if edits else ""
    return commit.decode()[:12] + suffix


def _folder_of_the_trainer(plan: Plan) -> Path:
    """That of the command's first file which git tracks, or else the one in which the job runs."""
    # The program is looked at last, since it may be a shared launcher.
    words = plan.job.command or []
    for word in [*words[1:], *words[:1]]:
        path = Path(plan.folder, word)
        if os.path.isfile(path) and _git((real := path.resolve()).parent, "ls-files", "--", real.name):
            return real.parent
    return Path(plan.folder)


def _git(folder: Path, *arguments: str) -> bytes:
    """What it prints, or nothing if it fails."""
    try:
        return subprocess.run(
            ["git", "--literal-pathspecs", *arguments],
            cwd=folder,
            env={name: value for name, value in os.environ.items() if name not in _OF_ANOTHER_REPOSITORY},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return b""
