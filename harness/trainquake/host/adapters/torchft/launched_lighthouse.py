"""Reports a `torchft_lighthouse` that the job's own launcher has started."""

from __future__ import annotations

import argparse
import os
import sys

from trainquake.host.adapters.torchft import LIGHTHOUSE
from trainquake.host.probe.agent_link import launched


def is_this_process() -> bool:
    return any(os.path.basename(word) == "torchft_lighthouse" for word in sys.orig_argv[1:2])


def register() -> None:
    # The defaults are torchft's.
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--bind", default=":29510")
    parser.add_argument("--min_replicas", type=int, default=1)
    parser.add_argument("--join_timeout_ms", type=int, default=60_000)
    parser.add_argument("--heartbeat_timeout_ms", type=int, default=5_000)
    given = parser.parse_known_args()[0]
    settings = {
        "min_replicas": given.min_replicas,
        "join": given.join_timeout_ms / 1000,
        "heartbeat": given.heartbeat_timeout_ms / 1000,
    }
    launched.register(None, int(given.bind.rpartition(":")[2]), service=LIGHTHOUSE, settings=settings)
