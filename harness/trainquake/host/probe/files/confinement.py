"""For `trainquake resume`: refuses a job that saves outside its folder, where no try would see that.

It spares the user a verdict that means nothing. What keeps their files safe is `host/guard/`.
"""

from __future__ import annotations

import os
import sys
import traceback
from typing import Any

from trainquake.host.probe.agent_link.link import Link
from trainquake.host.protocol import SAVED_OUTSIDE
from trainquake.host.system.files import is_inside
from trainquake.host.system.source_lines import user_line


class Confinement:
    def __init__(self, link: Link) -> None:
        self._link = link
        #: The run's folder, and the job's temporary files, which it may move there.
        self._allowed: list[str] = []
        #: Where checkpoints have been saved, moved or copied.
        self._checkpoints: set[str] = set()

    def begin(self, run_dir: str) -> None:
        self._allowed.append(os.path.realpath(run_dir))
        sys.addaudithook(self._audit)

    def check(self, path: str) -> None:
        """The job is about to save there."""
        if not (self._allowed and os.path.isabs(path)):
            return
        self._checkpoints.add(path)
        if not any(is_inside(path, folder) for folder in self._allowed):
            stack = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None)]
            self._link.stop_the_job(
                f"the job saves to {path}, which is outside {{run_dir}}, at {user_line(stack)};"
                " have it save there, as in --checkpoints '{run_dir}/ck'",
                SAVED_OUTSIDE,
            )

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
            self._allowed.append(_real(arguments[0]))
        elif event in ("os.rename", "shutil.copyfile") and self._link.is_open:
            if any(isinstance(path, int) for path in arguments[:2]):
                return
            source, new = map(_real, arguments[:2])
            for moved in [path for path in self._checkpoints if is_inside(path, source)]:
                path = new + moved.removeprefix(source)
                # A try that starts from a recorded state would find the older file, and not the copy.
                if event == "os.rename" or (os.path.exists(path) and path not in self._checkpoints):
                    self.check(path)
                self._checkpoints.add(path)


def _real(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))
