"""Reports what a rank holds when its state goes to a peer or a file, and when it comes back."""

from __future__ import annotations

import functools
import os
import re
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from trainquake.host.probe import matching
from trainquake.host.probe.confinement import Confinement
from trainquake.host.probe.digest import digest, local
from trainquake.host.probe.link import Link
from trainquake.host.probe.parts import leaves
from trainquake.host.probe.readings import Readings
from trainquake.host.protocol import Fields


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
        restore = torch.set_rng_state

        @functools.wraps(restore)
        def set_rng_state(new_state: Any) -> None:
            restore(new_state)
            # A data loader's iterator draws once from this generator, often before the first step.
            if self.starting and self.loads and len(self._restored) < 10:
                with link.guard:
                    self._restored.add(digest([torch.get_rng_state()]))

        torch.set_rng_state = torch.random.set_rng_state = set_rng_state

    def joined(self, step: Callable[[], int]) -> None:
        self.step, self.starting, self._resumed = step, True, None

    def sent(self, state: Any, **fields: Any) -> None:
        contents = matching.contents_of(state)
        self._link.event("sent", **self._readings.take().fields(contents), **fields)

    def received(self, state: Any, seconds: float) -> None:
        size = sum(local(value).nbytes for _, value in leaves(state) if isinstance(value, torch.Tensor))
        self._link.event("received", seconds=seconds, bytes=size)

    def before_heal(self, state: Any) -> Callable[..., None]:
        """Returns what reports the heal, once that state has been loaded."""
        self.starting = False
        contents, before = matching.contents_of(state), self._random_states()

        def healed(**fields: Any) -> None:
            held = self._readings.take(look_again=True).fields(contents)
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
        began, contents = time.monotonic(), matching.contents_of(state)
        held = self._readings.take().fields(contents)["held"]
        sizes = {local(each).numel() for each in self._readings.inventory.optimizers.parameters()}
        fields: Fields = matching.summary(contents, sizes) | {
            "step": self.step(),
            "file": re.sub(r"\d+", "N", file.rpartition("/")[2]),
            "has_step": any(path.endswith("batches_committed") for path in contents),
            "in_background": in_background,
            "path": path,
        }

        def finished(future: Any) -> None:
            self._link.event("save-finished", step=fields["step"], failed=future.exception() is not None)

        def saved(result: Any) -> None:
            self._link.event("saved", held=held, seconds=time.monotonic() - began, **fields)
            with self._link.guard:
                if in_background:
                    getattr(result, "upload_completion", result).add_done_callback(finished)

        return saved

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
