"""The actor in each process of a mesh. It is a rank's trainer, or a service."""

from __future__ import annotations

import faulthandler
import importlib
import json
import os
import subprocess
import sys

from monarch.actor import Actor, endpoint

from trainquake.host import probe
from trainquake.host.monarch.registration import register_process
from trainquake.host.protocol.messages import ExitStatus, Spawn
from trainquake.host.system import PACKAGE_ROOT, proxies
from trainquake.host.system.machine import free_port


class ProcessActor(Actor):
    @endpoint
    def free_port(self) -> int:
        return free_port()

    @endpoint
    def run(self, request: Spawn) -> None:
        """Returns only if the job ends by itself. An error reaches the caller with its traceback."""
        self._agent = register_process(request)
        # A signal leaves no traceback otherwise.
        faulthandler.enable()
        # The worker's own begin with the agent's folder.
        os.environ.update(
            {
                name: value
                for name, value in request.env.items()
                if name not in ("PATH", "PYTHONPATH", "LD_PRELOAD")
            }
        )
        os.environ.update(proxies.exemptions(os.environ, PACKAGE_ROOT))
        try:
            os.chdir(request.cwd or ".")
            self._work(request)
        except BaseException as error:
            self._agent.send(ExitStatus(getattr(error, "returncode", 1)))
            sys.excepthook(*sys.exc_info())
            # Monarch takes anything but an Exception for its own failure.
            raise (error if isinstance(error, Exception) else RuntimeError(repr(error))) from error.__cause__
        self._agent.send(ExitStatus(0))

    def _work(self, request: Spawn) -> None:
        if not request.is_module:
            subprocess.run(request.argv, stdin=subprocess.DEVNULL, check=True)
            return
        probe.install()
        module, settings = request.argv
        importlib.import_module(module).run(json.loads(settings))


class TrainerActor(ProcessActor):
    pass


class ServiceActor(ProcessActor):
    pass
