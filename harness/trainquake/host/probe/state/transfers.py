"""Reports what a rank holds when its state goes to a peer or a file, and when it comes back."""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from trainquake.host.probe import imports
from trainquake.host.probe.agent_link.link import Link
from trainquake.host.probe.files.confinement import Confinement
from trainquake.host.probe.state import matching
from trainquake.host.probe.state.parts import leaves
from trainquake.host.probe.state.readings import Readings
from trainquake.host.probe.tensors import device
from trainquake.host.probe.tensors.digest import digest
from trainquake.host.protocol import Fields

_MOST_RESTORED = 30


class Transfers:
    def __init__(self, link: Link, readings: Readings) -> None:
        self._link, self._readings = link, readings
        #: The steps that the job has committed. None until it has joined.
        self.step: Callable[[], int] | None = None
        #: Whether a load now would still be a resume: nothing has been trained since the start.
        self.starting = True
        self.loads = 0
        self._confinement = Confinement(link)
        self._resumed: tuple[int, int] | None = None
        self._restored: set[str] = set()
        self._watch_setter("torch.random", "set_rng_state", "get_rng_state")
        torch.set_rng_state = torch.random.set_rng_state
        self._watch_setter("random", "setstate", "getstate")
        imports.after("numpy.random", lambda: self._watch_setter("numpy.random", "set_state", "get_state"))

    def _watch_setter(self, module_name: str, setter: str, getter: str) -> None:
        """A job may draw from a global generator between its load and its first pass, as mixup does."""
        module = sys.modules[module_name]
        restore = getattr(module, setter)

        @functools.wraps(restore)
        def watched(*args: Any, **kwargs: Any) -> None:
            restore(*args, **kwargs)
            if self.starting and self.loads and len(self._restored) < _MOST_RESTORED:
                with self._link.guard:
                    self._restored.add(digest(value for _, value in leaves(getattr(module, getter)())))

        # pickle finds a function by these names.
        watched.__module__, watched.__qualname__ = module_name, setter
        setattr(module, setter, watched)

    def joined(self, step: Callable[[], int]) -> None:
        self.step, self.starting, self._resumed = step, True, None

    def sent(self, state: Any, **fields: Any) -> None:
        contents = matching.snapshot_of(state)
        self._link.event("sent", **self._readings.take().compared_with(contents)(), **fields)

    def received(self, state: Any, seconds: float) -> None:
        size = sum(
            device.local(value).nbytes for _, value in leaves(state) if isinstance(value, torch.Tensor)
        )
        self._link.event("received", seconds=seconds, bytes=size)

    def before_heal(self, state: Any) -> Callable[..., None]:
        """Returns what reports the heal, once that state has been loaded."""
        self.starting = False
        contents, before = matching.snapshot_of(state), self._random_states()

        def healed(**fields: Any) -> None:
            held = self._readings.take(look_again=True).compared_with(contents)()
            kept = [owner for owner, now in self._random_states().items() if now == before.get(owner)]
            self._link.event("healed", kept=kept, **held, **fields)

        return healed

    def _random_states(self) -> dict[str, str]:
        parts = (part for part in self._readings.inventory.parts() if part.kind == "random state")
        return {part.owner: digest(value for _, value in part.read()) for part in parts}

    def saving(self, state: Any, file: str, in_background: bool) -> Callable[[Any], None] | None:
        """Returns what takes the call's result and reports the save, if that has the trainer's state."""
        # Another thread's save is of a copy, and the trainer has gone on since.
        if self.step is None or threading.get_ident() != self._readings.inventory.thread:
            return None
        if not self._may_hold_state(state):
            return None
        path = "" if file in ("", "?") or "://" in file else os.path.realpath(file)
        self._confinement.check(path)
        began = time.monotonic()
        fields: Fields = {
            "step": self.step(),
            "file": re.sub(r"\d+", "N", file.rpartition("/")[2]),
            "in_background": in_background,
            "path": path,
        }
        # Any delay would let the job's copies finish, and hide that it has not waited for them.
        described = None if device.busy_device() else self._describe_save(state)()

        def finished(future: Any) -> None:
            self._link.event("save-finished", step=fields["step"], failed=future.exception() is not None)

        def saved(result: Any) -> None:
            now = time.monotonic()
            send = functools.partial(self._link.event, "saved", t=now, seconds=now - began, **fields)
            with self._link.guard:
                if described is None and device.busy_device():
                    describe = self._describe_save(state)
                    self._link.backlog.add(lambda: send(**describe()))
                else:
                    self._link.catch_up()
                    send(**(described or self._describe_save(state)()))
                if in_background:
                    getattr(result, "upload_completion", result).add_done_callback(finished)

        return saved

    def _describe_save(self, state: Any) -> Callable[[], Fields]:
        """Reads that state and the trainer's own. Only what it returns waits for a device."""
        snapshot = matching.snapshot_of(state, as_it_is=True)
        compare = self._readings.take().compared_with(snapshot)
        sizes = {device.local(weight).numel() for weight in self._readings.inventory.optimizers.parameters()}

        def describe() -> Fields:
            contents = snapshot.contents()
            return matching.summary(contents, sizes) | {
                "held": compare()["held"],
                "has_step": any(path.endswith("batches_committed") for path in contents),
            }

        return describe

    def _may_hold_state(self, state: Any) -> bool:
        """A job may write its data position or its outputs at every step, and digests take time."""

        def sign(name: str, value: Any) -> object:
            return getattr(value, "shape", None) or (
                len(value) if type(value) is bytes else name.rpartition(".")[2]
            )

        live = {sign(*item) for part in self._readings.inventory.parts() for item in part.read()}
        live = {each for each in live if not (isinstance(each, str) and each.isdigit())}
        return any(sign(*leaf) in live for leaf in leaves(state))

    def about_to_update(self) -> None:
        # Not so before that: torch's distributed checkpoints step an optimizer in order to load it.
        self.starting &= self._resumed is None

    def about_to_train(self) -> None:
        """A rank that starts beyond step 0 has resumed, however it read its checkpoint."""
        if self.starting and self.step and (step := self.step()) and self._resumed != (step, self.loads):
            self._resumed = step, self.loads
            self._link.event("resumed", step=step, **self.holdings())

    def holdings(self) -> Fields:
        """What a rank that is starting holds."""
        held = self._readings.take(look_again=True).fields()["held"]
        return {"held": held, "restored": sorted(self._restored)}
