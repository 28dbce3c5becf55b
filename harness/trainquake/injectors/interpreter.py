"""Process faults that happen inside a rank's interpreter."""

from __future__ import annotations

import ctypes
import os
import resource
import time

from trainquake.injectors.hit import Report

_HEADROOM = 64 << 20


def exit_at_once(hit: Report) -> None:
    hit.landed(f"pid {os.getpid()} called _exit({hit.settings['code']})")
    os._exit(hit.settings["code"])


def exception(hit: Report) -> None:
    hit.landed(f"RuntimeError raised in pid {os.getpid()}")
    raise RuntimeError(hit.settings["message"])


def gil_hold(hit: Report) -> None:
    # Unlike CDLL, PyDLL keeps the GIL during a call.
    sleep = ctypes.PyDLL(None).usleep
    hit.landed(f"pid {os.getpid()} entered a C call that keeps the GIL")
    began = time.monotonic()
    while (left := began + hit.duration - time.monotonic()) > 0:
        sleep(int(min(left, 2000) * 1e6) + 1)
    hit.ended(f"held for {time.monotonic() - began:.2f} s")


def oom(hit: Report) -> None:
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
        hit.landed(f"the allocator said: {str(error).splitlines()[0][:300]}")
        raise
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    hit.missed("the allocation succeeded")
