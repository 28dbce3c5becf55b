"""Process faults that happen inside a rank's interpreter."""

from __future__ import annotations

import ctypes
import os
import resource
import time
from typing import Annotated

from trainquake.host.injectors.victims import RankInjection
from trainquake.host.plugins.keys import Bounds
from trainquake.host.plugins.registry import DEFAULT_DURATION, fault

_HEADROOM = 64 << 20


@fault("exit", where="rank", manual=True, fatal=True)
def exit_at_once(injection: RankInjection, code: Annotated[int, Bounds(ge=1, le=255)] = 1) -> None:
    """The rank exits at once with `code`, and cleans nothing up."""
    injection.landed(f"pid {os.getpid()} called _exit({code})")
    os._exit(code)


@fault("exception", where="rank", manual=True)
def exception(
    injection: RankInjection, message: Annotated[str, Bounds(max_length=1000)] = "injected by trainquake"
) -> None:
    """A RuntimeError is raised in the trainer."""

    def fail() -> None:
        injection.landed(f"RuntimeError raised in pid {os.getpid()}")
        raise RuntimeError(message)

    injection.victim.in_the_trainer(fail)


@fault("gil-hold", where="rank", manual=True, duration=DEFAULT_DURATION)
def gil_hold(injection: RankInjection) -> None:
    """No Python runs for `duration`, while heartbeats go on."""
    # Unlike CDLL, PyDLL keeps the GIL during a call.
    sleep = ctypes.PyDLL(None).usleep
    injection.landed(f"pid {os.getpid()} entered a C call that keeps the GIL")
    began = time.monotonic()
    while (left := began + injection.duration - time.monotonic()) > 0:
        sleep(int(min(left, 2000) * 1e6) + 1)
    injection.ended(f"held for {time.monotonic() - began:.2f} s")


@fault("oom", where="rank", manual=True)
def oom(injection: RankInjection) -> None:
    """torch's allocator runs out of memory."""
    injection.victim.in_the_trainer(lambda: _run_out_of_memory(injection))


def _run_out_of_memory(injection: RankInjection) -> None:
    """Makes torch's own allocator fail, under a limit on this process, so the machine never runs short."""
    import torch

    limits = resource.getrlimit(resource.RLIMIT_AS)
    try:
        if torch.cuda.is_initialized():
            torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")
        else:
            with open("/proc/self/statm") as file:
                used = int(file.read().split()[0]) * resource.getpagesize()
            if limits[0] == resource.RLIM_INFINITY or used + _HEADROOM < limits[0]:
                resource.setrlimit(resource.RLIMIT_AS, (used + _HEADROOM, limits[1]))
            torch.empty(64 * _HEADROOM, dtype=torch.uint8, device="cpu")
    except (RuntimeError, MemoryError) as error:
        injection.landed(f"the allocator said: {str(error).splitlines()[0][:300]}")
        raise
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    injection.missed("the allocation succeeded")
