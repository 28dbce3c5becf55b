"""A folder under the real storage interposer and its watcher, with no agent and no torch."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import trainquake
from trainquake.backends.interposer import storage_interposer
from trainquake.host.protocol.messages import WatchStorage
from trainquake.host.storage.watcher import StorageWatcher

#: Makes a Python process a rank that has made one step, so that what it writes is a save.
AS_A_RANK = f"""
import os, sys, types
sys.modules["trainquake"] = types.ModuleType("trainquake")
sys.modules["trainquake"].__path__ = [{os.path.dirname(trainquake.__file__)!r}]
from trainquake.host.probe.files.storage import StorageContext
rank = StorageContext()
rank.joined(0, 0)
rank.committed(1)
"""


class WatchedFolder:
    def __init__(self, path, agent):
        self.path, self.said, self.library = path, [], Path(agent, "storage.so")
        path.mkdir()
        self.library.write_bytes(storage_interposer())
        settings = WatchStorage(folder=str(path), library="", is_shared=False, follows_syncs=True)
        self.watcher = StorageWatcher(f"{agent}/probes.storage", settings, self.said.append)
        self.variables = {
            "TRAINQUAKE_AGENT": f"{agent}/probes",
            "TRAINQUAKE_ATTEMPT": "0/0",
            "TRAINQUAKE_STORAGE": self.watcher.folder,
        }

    def run(self, *command, watched=True):
        env = {"PATH": os.defpath} | (self.variables | {"LD_PRELOAD": str(self.library)} if watched else {})
        done = subprocess.run(command, cwd=self.path, env=env, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, f"status {done.returncode}: {done.stdout}{done.stderr}"
        return done.stdout

    def python(self, code, python=sys.executable):
        return self.run(python, "-ISBc", AS_A_RANK + code)

    def job(self, script):
        """A shell script that a rank runs as its save."""
        self.python(f"os.makedirs('.', exist_ok=True); sys.exit(bool(os.system({'set -e; ' + script!r})))")

    def another_program(self, script):
        self.run("sh", "-ec", script, watched=False)

    def lose_power(self, loses_names=True):
        with self.watcher.lock:
            lost = self.watcher.durability.lose(loses_names)
        assert self.events("gap") == []
        return lost

    def events(self, kind):
        return [item for item in self.said if isinstance(item, dict) and item["type"] == kind]

    def texts(self):
        """Of every file in the folder and beside it, by its path from the folder."""
        found = (path for path in self.path.parent.rglob("*") if path.is_file() and not path.is_symlink())
        return {os.path.relpath(path, self.path): path.read_text().strip() for path in found}


@contextlib.contextmanager
def watched_folder(parent):
    with tempfile.TemporaryDirectory(dir="/tmp") as agent:
        yield WatchedFolder(Path(parent, "ck"), agent)


def as_an_ordinary_user():
    """What to put before a command, so that modes bind it."""
    return ["unshare", "--user", "--map-user=1000", "--map-group=1000"] if os.geteuid() == 0 else []
