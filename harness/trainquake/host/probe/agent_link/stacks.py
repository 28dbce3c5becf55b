"""Writes the rank's Python stacks for its agent, and reads its last collectives from the flight recorder."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import sys
import threading
import time

from trainquake.host.probe.agent_link.link import Link
from trainquake.host.protocol import Fields
from trainquake.host.protocol.messages import StacksDumped, StacksGoTo

#: Programs that use real-time signals count them from the lowest.
_SIGNAL = signal.SIGRTMAX - 3
#: Gloo's, and that of RCCL or NCCL, which only a build for GPUs has.
_RECORDERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
_LAST = 5


class StackDumps:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._file = -1

    def follow_this_thread(self) -> None:
        path = os.path.join(os.path.dirname(os.environ["TRAINQUAKE_AGENT"]), f"stacks.{os.getpid()}")
        if self._file < 0:
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            # This handler is C, and so runs even while some thread keeps the GIL.
            faulthandler.register(_SIGNAL, self._file)
        self._link.send(StacksGoTo(path, _SIGNAL, self._link.listener, threading.get_ident()))

    def dump(self, number: int) -> None:
        faulthandler.dump_traceback(self._file)
        self._link.send(StacksDumped(number, _last_collectives()))


def _last_collectives() -> list[Fields]:
    c10d = sys.modules["torch"]._C._distributed_c10d
    dumps = (getattr(c10d, name)() for name in _RECORDERS if hasattr(c10d, name))
    entries = [entry for dump in dumps for entry in json.loads(dump).get("entries", ())]
    return [
        {
            "name": entry["profiling_name"],
            "number": entry["collective_seq_id"],
            "sizes": entry["input_sizes"][:4],
            "finished": entry["retired"] or entry["state"] == "completed",
            "age": (time.time_ns() - entry["time_created_ns"]) / 1e9,
            "timeout": entry["timeout_ms"] / 1000,
        }
        for entry in sorted(entries, key=lambda entry: entry["time_created_ns"])[-_LAST:]
    ]
