"""Follows a rank through each round, and turns what it sees into events.

A round is one attempt at a step: a quorum, perhaps a heal, a contribution and a vote.
"""

from __future__ import annotations

import collections
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from trainquake.injectors.connections import reset_own
from trainquake.probe import disk
from trainquake.probe.injecting import Injections
from trainquake.probe.inputs import Inputs
from trainquake.probe.link import Link
from trainquake.probe.losses import Losses, loss_fields, number
from trainquake.probe.tripwires import Tripwires
from trainquake.wire import Message

if TYPE_CHECKING:
    from trainquake.probe.commits import Synced
    from trainquake.probe.training import Optimizers
    from trainquake.probe.transfers import Transfers

#: The whole weights are sent this often, so that the rounding errors of a replay never grow for long.
_UPDATES_BETWEEN_ANCHORS = 25
_TRAINER_PHASES = ("before-quorum", "before-allreduce", "before-commit", "after-commit")


class Observer:
    optimizers: Optimizers
    transfers: Transfers

    def __init__(self) -> None:
        self.link = Link()
        self.guard = self.link.guard
        self.injections = Injections(self.link, lambda: self.optimizers.parameters())
        self.sync = "ddp"
        self._tripwires = Tripwires(self.link)
        self._losses = Losses()
        self._samples: list[int] = []
        self._released = threading.Event()
        self._inputs = Inputs() if os.environ["TRAINQUAKE_INCARNATION"].endswith("/0") else None
        self._replayed = "TRAINQUAKE_REPLAY" in os.environ
        self._step = 1
        self._quorum_id = self._updates = self._updates_last_round = 0
        #: How many samples there were by each inner update since the last contribution.
        self._batch_ends: list[int] = []
        self._roles: list[str] = []
        self._members: list[str] = []
        self._disk_reads: collections.deque[list[str]] = collections.deque(maxlen=20)
        self._first_round = True
        #: Since when it has been waiting for a quorum, if it is.
        self._asked: float | None = None
        self._refused = False
        #: After a DDP commit, the optimizers that have stepped. None when no update is awaited.
        self._stepped: set[int] | None = None

    # What torch reports

    def torch_imported(self) -> None:
        with self.guard:
            from trainquake.probe import batches, commits, inventory, readings, training, transfers

            self.optimizers = training.Optimizers(self._before_update, self._after_update)
            self._inventory = inventory.Inventory(self.optimizers)
            reader = readings.Readings(self.link, self._inventory)
            self._commits = commits.Commits(self.link, reader)
            self.transfers = transfers.Transfers(self.link, reader)
            self._batches = batches.Batches(self._inventory, self.guard, self.transfers.about_to_train)
            training.watch_backward(self._backward)
            training.watch_scaling(self._scaled)
            disk.watch(self._read_from_disk)
            disk.watch_saves(self._saving)

    def _saving(self, state: object, file: str, in_background: bool) -> Callable[[], None] | None:
        with self.guard:
            return self.transfers.saving(state, file, in_background)
        return None

    def _read_from_disk(self, state: object) -> None:
        with self.guard:
            self.transfers.loads += 1
            if self.link.is_open and self.transfers.starting:
                self._batches.watch_models()
            self._disk_reads.append(disk.parts_of(state))
            self._report_disk_reads()

    def _report_disk_reads(self) -> None:
        while self.link.is_open and self._disk_reads:
            self.link.event("disk-read", parts=self._disk_reads.popleft())

    def record(self, loss: Any, samples: Iterable[int] | None, held_out: Any) -> None:
        with self.guard:
            if loss is not None:
                self._losses.recorded(loss)
            if samples is not None:
                self._batches.wanted = False
                self._samples.extend(samples if type(samples) is range else map(int, samples))
            if held_out is not None:
                self.link.event("held-out", **loss_fields(number(held_out)))

    def _scaled(self, loss: Any) -> None:
        with self.guard:
            self._losses.scaled(loss)

    def _backward(self, loss: Any) -> None:
        with self.guard:
            self._losses.backward(loss)
            if self.link.is_open:
                self._batches.backward()
                # In case no model was seen to be called.
                self.transfers.about_to_train()
        self.injections.run_deferred()

    def _before_update(self, optimizer: Any) -> None:
        self._losses.updated()
        self.transfers.about_to_update()
        self._updates += self.sync != "ddp" and optimizer not in self.optimizers.outer
        if self.sync != "ddp" and len(self._samples) > max(self._batch_ends[-1:], default=0):
            self._batch_ends.append(len(self._samples))
        if self._refused and self.sync == "ddp":
            self._refused = False
            self.link.event("stray-update")

    def _after_update(self, optimizer: Any) -> None:
        if self._stepped is not None:
            self._stepped.add(id(optimizer))
            if self._stepped.issuperset(map(id, self.optimizers.inner())):
                self.updated()

    # What torchft reports

    def joined(self, rank: int, step: Callable[[], int], **fields: Any) -> None:
        if not self.link.is_open:
            self._tripwires.rank = rank
            self.link.open(rank, self._handle)
        self._members, self._first_round, self._refused, self._stepped = [], True, False, None
        self.link.event("joined", **fields)
        with self.guard:
            self._inventory.thread = threading.get_ident()
            self.transfers.joined(step)
            self._batches.watch_models()
        self._report_disk_reads()

    def round_begins(self, step: int, announce: Callable[[], None]) -> None:
        if self._stepped is not None:
            # Some optimizer sat this step out.
            self.updated(skipped=True)
        self._step, self._refused = step, False
        if self._first_round:
            self._first_round = False
            with self.guard:
                self._inventory.thread = threading.get_ident()
                self._inventory.parts()
                self._batches.watch_models()
                self.transfers.about_to_train()
            with self.guard:
                self._wait_for_the_others(announce)
                self._tripwires.begin_step(step, (), after_commit=False)
        self.reach("before-quorum")
        self._asked = time.monotonic()

    def _wait_for_the_others(self, announce: Callable[[], None]) -> None:
        """Without this barrier the quickest replicas would train alone, and no two runs would match."""
        from trainquake.probe.training import accelerator

        self.link.event(
            "ready",
            sync=self.sync,
            fragments=len(self.optimizers.outer),
            step=self._step - 1,
            **accelerator(),
        )
        if not self._released.is_set():
            announce()
            self.link.send({"op": "waiting"})
        while not self._released.wait(0.5) and not self.link.closed.is_set():
            pass

    def quorum_formed(self, members: list[str], roles: list[str], **fields: Any) -> None:
        self._step, self._roles, self._quorum_id = fields["max_step"] + 1, roles, fields["quorum_id"]
        self._asked = None
        if members != self._members:
            self._members = fields["members"] = members
        self.link.event("quorum", **fields)

    def batches(self) -> Message:
        return {"samples": list(self._samples), "batch_ends": list(self._batch_ends)}

    def contributes(self, counts: bool) -> None:
        with self.guard:
            self.link.event("contribution", counts=counts, **self.batches(), **self._losses.if_at_hand())
            self._samples, self._batch_ends = [], []

    def voted(self, committed: bool, step: int, participants: int) -> None:
        with self.guard:
            fields = self._losses.so_far() | {"rates": self.optimizers.rates(), "participants": participants}
            fields |= self._batches.of_the_round()
            self.transfers.starting = False
            self.link.event("vote", committed=committed, step=step, updates=self._updates, **fields)
            self._losses.clear()
            self._updates, self._updates_last_round = 0, self._updates
            self._step, self._refused = step, not committed
            if not committed:
                self._tripwires.begin_step(step, self._roles, after_commit=False)
            elif self.sync == "ddp":
                self._stepped = set()

    def updated(self, synced: Callable[[], Synced] | None = None, skipped: bool = False) -> None:
        """A commit's update is done.

        `synced` is what the replicas now share, where that is not everything.
        """
        self._stepped = None
        with self.guard:
            more, step = {}, self._step
            if self._replayed and self._tripwires.rank == 0:
                every = max(1, _UPDATES_BETWEEN_ANCHORS // max(1, self._updates_last_round))
                more = self._commits.for_replay(
                    step, self._quorum_id, synced, every * ("store-host" in self._roles)
                )
            self._commits.report(step, self._quorum_id, synced, skipped, **more)
            if self._inputs is not None:
                inputs, self._inputs = self._inputs, None
                self.link.event("inputs", fingerprint=inputs.fingerprint())
        self.reach("after-commit")
        with self.guard:
            self._tripwires.begin_step(self._step + 1, self._roles, after_commit=True)

    def reach(self, phase: str) -> None:
        tripped = False
        if self._tripwires.armed or self._tripwires.waiting:
            with self.guard:
                tripped = self._tripwires.reach(phase, self._step, self._roles)
        # torchft's own threads get an exception only when it was aimed at their phase.
        if tripped or phase in _TRAINER_PHASES:
            self.injections.run_deferred()

    def _handle(self, message: Message) -> None:
        if message["op"] == "release":
            self._released.set()
        elif message["op"] in ("itemize", "stop-sampling"):
            self._commits.handle(message)
        elif message["op"] == "report-waiting":
            if (asked := self._asked) is not None:
                self.link.event("awaiting-quorum", step=self._step, seconds=time.monotonic() - asked)
        elif message["op"] == "reset":
            reset_own(message["inodes"])
        elif message["op"] == "inject":
            self.injections.accept(message)
        else:
            self._tripwires.handle(message)
