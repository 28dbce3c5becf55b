"""What a run holds that no agent can release. A reaper reads this if the controller dies."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainquake.backends.helper import end_helper, start_helper
from trainquake.errors import BackendError, TrainquakeError
from trainquake.host.protocol.connection import in_background
from trainquake.host.system import scratch
from trainquake.host.system.linux import Process
from trainquake.scenario.models import Profile

#: A line for the run, then one for each thing that its id alone would not find.
HOLDINGS = "holdings.jsonl"
#: A profile's other keys may hold secrets.
_FOR_SWEEPING = {"kubeconfig", "context", "namespace", "user", "port", "identity", "options", "python"}


class Ledger:
    def __init__(self, profile: Profile, run_folder: Path) -> None:
        #: Everything that a backend makes is named or labelled with this.
        self.run = f"trainquake-{os.urandom(5).hex()}"
        self.run_folder = run_folder
        self._profile = profile
        self._folder: Path | None = None
        self._lock = threading.Lock()

    def open(self) -> None:
        """Call this before anything is made."""
        self._folder = Path(tempfile.mkdtemp(prefix=scratch.PREFIX, dir=scratch.parent()))
        self._hold = scratch.hold(str(self._folder))
        config = self._profile.backend_config.model_dump(mode="json", include=_FOR_SWEEPING)
        profile = {"backend": self._profile.backend, self._profile.backend: config}
        self._append({"run": self.run, "profile": profile})
        self._reaper = start_helper(
            "trainquake.backends.reaper",
            str(self._folder),
            outlives=True,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def enter(self, *entry: str) -> None:
        self._append(entry)

    def adopt(self, pid: int) -> None:
        """A process of the controller's own, such as an salloc that is still waiting."""
        scratch.enter(self._hold, Process.of(pid))

    def close(self, sweep: Callable[[Path], object]) -> None:
        if self._folder is None:
            return
        try:
            sweep(self._folder)
            end_helper(self._reaper)
        except TrainquakeError as error:
            raise BackendError(f"{self.run} may not be all gone ({error}); run: trainquake cleanup") from None
        finally:
            # After an error or a second Ctrl-C the reaper is still there, and this sets it to work.
            if self._reaper.returncode is None:
                in_background(self._reaper.communicate)
            os.close(self._hold)
        scratch.remove(self._folder)

    def _append(self, entry: object) -> None:
        assert self._folder is not None
        with self._lock, (self._folder / HOLDINGS).open("a") as file:
            file.write(json.dumps(entry) + "\n")


def read(folder: Path) -> list[Any]:
    with contextlib.suppress(FileNotFoundError):
        # A line that was cut short is of a thing that was never made.
        return [json.loads(line) for line in (folder / HOLDINGS).read_text().split("\n")[:-1]]
    return []
