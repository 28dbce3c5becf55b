"""Reports what a rank holds when its state goes to a peer or a file, and when it comes back."""

from __future__ import annotations

import functools
import re
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from trainquake.host.probe.agent_link.link import Link
from trainquake.host.probe.files.confinement import Confinement
from trainquake.host.probe.files.disk import real_path
from trainquake.host.probe.state import matching
from trainquake.host.probe.state.parts import leaves
from trainquake.host.probe.state.readings import Readings
from trainquake.host.probe.tensors import device
from trainquake.host.protocol import Fields
from trainquake.host.protocol.settings import SETTINGS


class Transfers:
    def __init__(self, link: Link, readings: Readings) -> None:
        self._link, self._readings = link, readings
        #: The steps that the job has committed. None until it has joined.
        self.step: Callable[[], int] | None = None
        #: Whether a load now would still be a resume: nothing has been trained since the start.
        self.starting = True
        self.loads = 0
        self.has_saved = False
        self.confinement = Confinement(link)
        #: The step of a save, until the next step begins.
        self._just_saved: int | None = None
        self._resumed: tuple[int, int] | None = None

    def loaded(self) -> None:
        self.loads += 1

    def joined(self, step: Callable[[], int]) -> None:
        self.step, self.starting, self._resumed = step, True, None

    def sent(self, state: Any, **fields: Any) -> None:
        contents = matching.snapshot_of(state)
        self._link.event(
            "sent", **self._readings.take(with_variables=True).compared_with(contents)(), **fields
        )

    def received(self, state: Any, seconds: float) -> None:
        size = sum(
            device.local(value).nbytes for _, value in leaves(state) if isinstance(value, torch.Tensor)
        )
        self._link.event("received", seconds=seconds, bytes=size)

    def before_heal(self, state: Any) -> Callable[..., None]:
        """Returns what reports the heal, once that state has been loaded."""
        self.starting = False
        contents = matching.snapshot_of(state)

        def healed(**fields: Any) -> None:
            reading = self._readings.take(look_again=True, with_variables=True)
            self._link.event("healed", **reading.compared_with(contents)(), **fields)

        return healed

    def saving(self, state: Any, file: str, in_background: bool) -> Callable[[Any], None] | None:
        """Returns what takes the call's result and reports the save, if that has the trainer's state."""
        # Another thread's save is of a copy, and the trainer has gone on since.
        if self.step is None or threading.get_ident() != self._readings.inventory.thread:
            return None
        if not self._may_hold_state(state):
            return None
        path = real_path(file)
        self.confinement.check(path)
        began, self.has_saved = time.monotonic(), True
        fields: Fields = {
            "step": self.step(),
            "file": re.sub(r"\d+", "N", file.rpartition("/")[2]),
            "in_background": in_background,
            "path": path,
        }
        self._just_saved = fields["step"]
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
        reading = self._readings.take(with_variables=True)
        compare = reading.compared_with(snapshot)

        def describe() -> Fields:
            generators = (
                own
                for part, own in zip(reading.parts, reading.by_part(), strict=True)
                if part.kind == "random state"
            )
            return matching.summary(snapshot, set(re.findall("." * 8, "".join(generators)))) | {
                "held": compare()["held"],
                "has_step": any(path.endswith("batches_committed") for path in snapshot.contents()),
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

    def round_begins(self) -> None:
        """A job may change its state between a save and its next step, and a resumed job would do so too."""
        step, self._just_saved = self._just_saved, None
        if step is None or not SETTINGS.reads_variables:
            return
        reading = self._readings.take(with_variables=True)

        def send() -> None:
            self._link.event("holding", moment="after a save", step=step, held=reading.fields()["held"])

        if reading.must_wait or not self._link.backlog.is_empty:
            self._link.backlog.add(send)
        else:
            send()

    def about_to_update(self) -> None:
        # Not so before that: torch's distributed checkpoints step an optimizer in order to load it.
        self.starting &= self._resumed is None

    def about_to_train(self) -> None:
        """A rank that starts beyond step 0 has resumed, however it read its checkpoint."""
        if self.starting and self.step and (step := self.step()) and self._resumed != (step, self.loads):
            self._resumed = step, self.loads
            self._link.event("resumed", step=step, held=self._readings.everything())
