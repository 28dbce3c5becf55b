"""The rank side: reports what the trainer does, and stops it at named phases.

Standard library only, until the trainer imports torch. It raises into the trainer only as a fault.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainquake.probe.observer import Observer

_observer: Observer | None = None


def record(*, loss: Any = None, samples: Iterable[int] | None = None, held_out: Any = None) -> None:
    """Report a batch's loss and sample ids, or a held-out loss. Outside a run this does nothing.

    Call it for each batch or micro-batch, before `backward()`. Losses are numbers or scalar tensors.
    """
    if _observer is not None:
        _observer.record(loss, samples, held_out)


@contextlib.contextmanager
def writing_checkpoint(step: int) -> Iterator[None]:
    """For the built-in workloads: the time goes to the run's account of goodput."""
    began = time.monotonic()
    yield
    if _observer is not None:
        _observer.link.event("checkpoint-written", step=step, seconds=time.monotonic() - began)


def refuse(reason: str) -> None:
    """For the built-in workloads: ends the run, since no restart would help."""
    if _observer is not None:
        _observer.link.refuse(reason)


def install() -> None:
    """Called at interpreter start in every Python process of a replica. It waits for torchft."""
    global _observer
    if _observer is not None or "TRAINQUAKE_INCARNATION" not in os.environ:
        return
    if address := os.environ.get("TRAINQUAKE_ADDRESS"):
        import socket

        # torchft advertises the host's name, which peers may be unable to look up, as a pod's is.
        socket.gethostname = lambda: address
    from trainquake.probe import imports, torchft_api
    from trainquake.probe.observer import Observer

    observer = _observer = Observer()
    imports.after("torch", observer.torch_imported)
    imports.after("torchft", lambda: torchft_api.wrap(observer))
