"""The rank side: reports what the trainer does, and stops it at named phases.

Standard library only, until the trainer imports torch. It raises into the trainer only as a fault.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from trainquake.host.protocol import BUCKET_ENDPOINT, WARM_PARENT

if TYPE_CHECKING:
    from trainquake.host.probe.observer import Observer

_observer: Observer | None = None


def record(
    *, loss: Any = None, samples: Iterable[int] | None = None, held_out: Any = None, **metrics: Any
) -> None:
    """Tell trainquake something about the current step. Outside a run this does nothing.

    Args:
        loss: A batch's loss, as a number or a scalar tensor. Give it for each batch or micro-batch, before
            `backward()`. Without it, the loss is inferred from the calls of `backward()`.
        samples: The ids of that batch's samples: whole numbers that name a sample across all replicas.
        held_out: A validation loss, after a step has been committed.
        metrics: Any other numbers, as in `record(grad_norm=norm)`. The reports show them, and your own
            checks can read them. One that is recorded after the optimizer's step belongs to that step.
    """
    if _observer is not None:
        _observer.record(loss, samples, held_out, metrics)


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
    """Called at interpreter start in every Python process of a replica. It waits for torch to be imported."""
    global _observer
    if _observer is not None or "TRAINQUAKE_ATTEMPT" not in os.environ:
        return
    if address := os.environ.get("TRAINQUAKE_ADDRESS"):
        import socket

        # A stack may advertise the host's name, which peers may be unable to look up, as a pod's is.
        socket.gethostname = lambda: address
    from trainquake.host.probe import imports
    from trainquake.host.probe.observer import Observer
    from trainquake.host.protocol.settings import SETTINGS

    SETTINGS.load()
    adapter = importlib.import_module(SETTINGS.adapter)
    _observer = Observer(adapter.TERMS)
    imports.after("torch", _observer.torch_imported)
    adapter.install(_observer)
    if BUCKET_ENDPOINT in os.environ:
        from trainquake.host.probe.files import buckets

        buckets.watch(_observer.storage, _observer.link)
    if WARM_PARENT not in os.environ:
        begin()


def begin() -> None:
    """The job's own code is about to run in this process, which may be a warm parent's child."""
    from trainquake.host.probe import imports
    from trainquake.host.probe.experiments import entropy
    from trainquake.host.protocol.settings import SETTINGS

    assert _observer is not None
    SETTINGS.load()
    entropy.pin()
    imports.after("torch", _observer.process_begins)
