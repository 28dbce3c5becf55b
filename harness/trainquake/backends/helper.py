"""A process that serves every run of this controller, and ends when its standard input closes."""

from __future__ import annotations

import atexit
import subprocess
import sys
from typing import Any

from trainquake.host.system import PACKAGE_ROOT

# The package may be importable only through this process's own sys.path.
_BOOT = (
    "import importlib, sys; sys.path.append(sys.argv.pop(1)); importlib.import_module(sys.argv.pop(1)).main()"
)


def start_helper(
    module: str, *arguments: str, outlives: bool = False, **options: Any
) -> subprocess.Popen[bytes]:
    # Its own session keeps Ctrl-C from reaching it before the controller has cleaned up.
    argv = [sys.executable, "-P", "-c", _BOOT, PACKAGE_ROOT, module, *arguments]
    process = subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True, **options)
    if not outlives:
        atexit.register(end_helper, process)
    return process


def end_helper(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with process:
        pass
