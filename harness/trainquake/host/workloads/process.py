"""Runs a built-in workload as a process of its own."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any


def run_as_a_process(run: Callable[[dict[str, Any]], None]) -> None:
    """Call `run` with the settings that the first argument has as JSON."""
    try:
        run(json.loads(sys.argv[1]))
    except Exception:
        # A normal exit would wait for torchft's quorum thread, with heartbeats going out meanwhile.
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
        os._exit(1)
