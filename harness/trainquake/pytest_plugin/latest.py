"""An invocation's folder, and the link `latest` that points to it.

The link has to leave the last verdict before it is known whether a chaos test will run, since pytest may be
killed at any moment. So the folder is opened at once, with no slow import, and withdrawn if none does.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
from datetime import UTC, datetime
from pathlib import Path

_PREFIX = "pytest-"
_STARTED = "pytest has started, and has not finished collecting the tests"


class InvocationFolder:
    def __init__(self, parent: Path) -> None:
        self.started = datetime.now(UTC).isoformat(timespec="milliseconds")
        self.path = parent / f"{_PREFIX}{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        # One process may call pytest.main twice in a second, and containers share their pids.
        while os.path.lexists(self.path):
            self.path = self.path.with_name(f"{self.path.name}-2")
        self.is_open = False
        self._link = parent / "latest"
        self._made_parents: list[Path] = []
        self._previous = ""

    @property
    def has_predecessor(self) -> bool:
        return self._linked().startswith(_PREFIX) or self._is_a_copy()

    def open(self) -> None:
        """Make the folder, with reports that give no verdict, and point `latest` to it."""
        if self.is_open:
            return
        self._made_parents = [folder for folder in self.path.parents if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        self.is_open, self._previous = True, self._linked()
        try:
            for name, text in _first_reports(self.started).items():
                (self.path / name).write_text(text, encoding="utf-8")
        finally:
            # Even on a full disk: no report is better than the last one.
            self._point_to(self.path.name)

    def withdraw(self) -> None:
        """Leave things as they were before `open`."""
        if not self.is_open:
            return
        self.is_open = False
        with contextlib.suppress(OSError):
            if self._linked() == self.path.name:
                if previous := self._link_to_restore():
                    self._point_to(previous)
                else:
                    self._link.unlink()
            shutil.rmtree(self.path)
            for folder in self._made_parents:
                folder.rmdir()

    def _link_to_restore(self) -> str:
        if not self._previous.startswith(_PREFIX) or (self.path.parent / self._previous).is_dir():
            return self._previous
        # Another pytest, which ran beside this one, has withdrawn its folder too.
        others = (path for path in self.path.parent.glob(f"{_PREFIX}*/") if path != self.path)
        return max((path.name for path in others), default="")

    def _linked(self) -> str:
        try:
            return os.readlink(self._link)
        except OSError:
            return ""

    def _is_a_copy(self) -> bool:
        """A cache or `cp -L` makes a folder of the link, and its verdict would stand for ever."""
        has_reports = all(
            (self._link / name).is_file() for name in ("summary.md", "junit.xml", "report.html")
        )
        return has_reports and not self._link.is_symlink()

    def _point_to(self, name: str) -> None:
        # Not every file system has links, and `latest` may be somebody's file or folder.
        with contextlib.suppress(OSError):
            if self._is_a_copy():
                self._link.rename(self._link.with_name(f"latest-before-{self.path.name}"))
            if self._link.is_symlink() or not self._link.exists():
                new = self.path / ".latest"
                new.symlink_to(name)
                new.replace(self._link)


def _first_reports(started: str) -> dict[str, str]:
    counts = 'tests="1" failures="0" errors="1"'
    return {
        "summary.md": f"## INCONCLUSIVE: {_STARTED}\n",
        "report.html": f"<!doctype html>\n<title>inconclusive</title>\n<h1>INCONCLUSIVE: {_STARTED}</h1>\n",
        "junit.xml": (
            f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites {counts}><testsuite name="pytest" {counts}>'
            f'<testcase name="the whole" classname="pytest"><error type="inconclusive" message="{_STARTED}"/>'
            "</testcase></testsuite></testsuites>\n"
        ),
        "invocation.json": json.dumps({"started": started, "verdict": "inconclusive", "stopped": _STARTED}),
    }
