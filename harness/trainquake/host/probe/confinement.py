"""For `trainquake resume`: stops a job that is about to save outside its run's folder."""

from __future__ import annotations

import os
import re
import sys
from typing import Any

from trainquake.host.probe.link import Link
from trainquake.host.protocol import SAVED_OUTSIDE

_CHECKPOINT = re.compile(r"^(?!.*(cache|inductor)).*\.(ckpt|pt|pth|pkl|pickle|npz|safetensors)$")


class Confinement:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._allowed: list[str] = []
        if "TRAINQUAKE_CONFINED" in os.environ:
            self._allowed.append(os.environ["TRAINQUAKE_RUN"])

            # A job may write a temporary file, and then move it.
            def audit(event: str, arguments: tuple[Any, ...]) -> None:
                if event in ("tempfile.mkstemp", "tempfile.mkdtemp"):
                    self._allowed.append(os.fsdecode(arguments[0]))
                elif event == "os.rename" or (event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY):
                    # Such a checkpoint is written from memory, or by pickle.
                    name = arguments[event == "os.rename"]
                    if link.is_open and not isinstance(name, int) and _CHECKPOINT.search(os.fsdecode(name)):
                        self.check(os.path.realpath(os.fsdecode(name)))

            sys.addaudithook(audit)

    def check(self, path: str) -> None:
        folders = (os.path.join(os.path.realpath(each), "") for each in list(self._allowed))
        if self._allowed and os.path.isabs(path) and not os.path.join(path, "").startswith(tuple(folders)):
            fix = "have it save there, as in --checkpoints '{run_dir}/ck'"
            self._link.refuse(f"the job saves to {path}, which is outside {{run_dir}}; {fix}", SAVED_OUTSIDE)
            # The run ends before a file of the user's is overwritten.
            self._link.closed.wait()
            os._exit(1)
