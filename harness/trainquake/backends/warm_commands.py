"""The warm parents of a user's own command. `host/startup/handover.py` says how they are used."""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from trainquake.backends.boot import unpack
from trainquake.backends.helper import end_helper
from trainquake.backends.interposer import (
    guard_interposer,
    loopback_library,
    python_path_keeper,
    storage_interposer,
)
from trainquake.host import guard
from trainquake.host.network import LOOPBACK
from trainquake.host.protocol import PATH_LIBRARY, WARM_PARENT
from trainquake.host.startup.handover import LEARN, USE
from trainquake.host.system import scratch

_MAIN = "from trainquake.host.warm_command import main; main()"
#: What only the first run has.
_OF_THE_FIRST_RUN = (LEARN, guard.VARIABLE)


class WarmCommands:
    def __init__(self) -> None:
        # Nobody else can read it: the notes have the job's variables.
        self._folder = Path(tempfile.mkdtemp(prefix=scratch.PREFIX, dir=scratch.parent()))
        self._ledger = scratch.hold(str(self._folder))
        self._parents: list[subprocess.Popen[bytes]] = []

    @property
    def learning(self) -> dict[str, str]:
        """The variables for the run that shows what to import."""
        return {LEARN: str(self._folder)}

    def start(self) -> dict[str, str]:
        """Returns the variables for a run that is to start warm. There are none if nothing was learnt."""
        code = self._folder / "code"
        libraries = {"storage.so": storage_interposer(), PATH_LIBRARY: python_path_keeper()}
        unpack(code, libraries | {LOOPBACK: loopback_library(), guard.LIBRARY: guard_interposer()})
        for path in sorted(self._folder.glob("*.json")):
            note = json.loads(path.read_bytes())
            path.write_text("\n".join(note["modules"]))
            # That run's agent has taken its folder with it.
            gone = os.path.dirname(note["env"]["TRAINQUAKE_AGENT"])
            env = {name: value.replace(gone, str(code)) for name, value in note["env"].items()}
            env = {name: value for name, value in env.items() if name not in _OF_THE_FIRST_RUN}
            with socket.socket(socket.AF_UNIX) as server:
                server.bind(str(path.with_suffix("")))
                server.listen(64)
                self._parents.append(
                    subprocess.Popen(
                        [note["python"], "-c", _MAIN, path, str(server.fileno())],
                        env=env | {"TRAINQUAKE_ATTEMPT": "0/1", WARM_PARENT: "1"},
                        cwd=code,
                        pass_fds=[server.fileno()],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        start_new_session=True,
                    )
                )
        return {USE: str(self._folder)} if self._parents else {}

    def close(self) -> None:
        for parent in self._parents:
            end_helper(parent)
        shutil.rmtree(self._folder, ignore_errors=True)
        os.close(self._ledger)
