"""The actor in each process of a mesh. It is a rank's trainer, or the lighthouse."""

from __future__ import annotations

import faulthandler
import importlib
import json
import os
import subprocess
import sys

from monarch.actor import Actor, endpoint

from trainquake import probe
from trainquake.actors.door import as_guest
from trainquake.agent.host import free_port
from trainquake.wire import Message


class ProcessActor(Actor):
    @endpoint
    def free_port(self) -> int:
        return free_port()

    @endpoint
    def run(self, request: Message) -> None:
        """Returns only if the job ends by itself. An error reaches the caller with its traceback."""
        self._agent = as_guest(request)
        # A signal leaves no traceback otherwise.
        faulthandler.enable()
        # The worker's own begin with the agent's folder.
        os.environ.update(
            {
                name: value
                for name, value in request["env"].items()
                if name not in ("PATH", "PYTHONPATH", "LD_PRELOAD")
            }
        )
        try:
            os.chdir(request["cwd"] or ".")
            self._work(request)
        except BaseException as error:
            self._agent.send({"code": getattr(error, "returncode", 1)})
            sys.excepthook(*sys.exc_info())
            # Monarch takes anything but an Exception for its own failure.
            raise (error if isinstance(error, Exception) else RuntimeError(repr(error))) from error.__cause__
        self._agent.send({"code": 0})

    def _work(self, request: Message) -> None:
        if not request.get("module", True):
            subprocess.run(request["argv"], stdin=subprocess.DEVNULL, check=True)
            return
        probe.install()
        module, settings = request["argv"]
        importlib.import_module(module).run(json.loads(settings))


class TrainerActor(ProcessActor):
    pass


class LighthouseActor(ProcessActor):
    pass
