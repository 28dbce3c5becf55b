"""Follows a rank through each round, and turns what it sees into events.

A round is one try at a step: its start, perhaps a heal, a contribution, and a commit or an abort.
The stack's adapter calls these methods, so nothing here knows which stack it is.
"""

from __future__ import annotations

import atexit
import collections
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from trainquake.host.injectors.connections import reset_own
from trainquake.host.probe.agent_link.breakpoints import Breakpoints
from trainquake.host.probe.agent_link.injecting import RankFaults
from trainquake.host.probe.agent_link.late_signals import LateSignal
from trainquake.host.probe.agent_link.link import Link
from trainquake.host.probe.agent_link.stacks import StackDumps
from trainquake.host.probe.experiments import entropy
from trainquake.host.probe.files import disk
from trainquake.host.probe.files.inputs import InputFingerprint
from trainquake.host.probe.files.storage import StorageContext
from trainquake.host.probe.steps.losses import Losses, loss_fields
from trainquake.host.probe.steps.metrics import MetricRecorder
from trainquake.host.probe.tensors import graphs
from trainquake.host.probe.tensors.device import Number, arrived, number
from trainquake.host.protocol import WARNING_SIGNALS, Fields
from trainquake.host.protocol.messages import (
    Answer,
    Arm,
    Close,
    Continue,
    Disarm,
    DumpStacks,
    Inject,
    Itemize,
    Message,
    ReadyToTrain,
    ReportWaiting,
    ResetConnections,
    SignalAfterStep,
    StartTraining,
    StopSampling,
)
from trainquake.host.protocol.settings import SETTINGS
from trainquake.host.protocol.terms import Terms
from trainquake.host.system.linux import Process

if TYPE_CHECKING:
    from trainquake.host.probe.state.commits import Commits, Synced
    from trainquake.host.probe.state.inventory import Inventory
    from trainquake.host.probe.state.readings import Readings
    from trainquake.host.probe.state.training import Optimizers
    from trainquake.host.probe.state.transfers import Transfers
    from trainquake.host.probe.steps.batches import Batches
    from trainquake.host.probe.steps.gradients import GradientSketches

#: The whole weights are sent this often, so that the rounding errors of a replay never grow for long.
_UPDATES_BETWEEN_ANCHORS = 25


def _signals_handled() -> list[str]:
    own = Process.of(os.getpid())
    return [name for name in WARNING_SIGNALS if own.handles(signal.Signals[name])]


class Observer:
    optimizers: Optimizers
    transfers: Transfers
    batches_seen: Batches
    gradients: GradientSketches
    inventory: Inventory
    readings: Readings
    commits: Commits

    def __init__(self, terms: Terms) -> None:
        self._terms, self._step_phases = terms, terms.step_phases
        self.link = Link()
        self.guard = self.link.guard
        self.faults = RankFaults(
            self.link, lambda: self.optimizers.inner(), lambda: self.optimizers.parameters()
        )
        self.storage = StorageContext()
        self.sync = "ddp"
        self._breakpoints = Breakpoints(self.link, terms.before_commit)
        self._late_signal = LateSignal()
        self._metrics = MetricRecorder(self.link)
        self._losses = Losses()
        self._stacks = StackDumps(self.link)
        self._samples: list[int] = []
        self._released = threading.Event()
        self._inputs = InputFingerprint() if os.environ["TRAINQUAKE_ATTEMPT"].endswith("/0") else None
        self._step = 1
        self._group_id = self._updates = self._updates_last_round = 0
        #: How many samples there were by each inner update since the last contribution.
        self._batch_ends: list[int] = []
        self._roles: list[str] = []
        #: Whether this is the one replica that sends the whole weights to a replay.
        self._leads = False
        self._members: list[str] = []
        self._disk_reads: collections.deque[Fields] = collections.deque(maxlen=20)
        self._first_round = True
        #: Since when it has been waiting for its peers, if it is.
        self._asked: float | None = None
        self._aborted = False
        #: After a DDP commit, the optimizers that have stepped. None when no update is awaited.
        self._stepped: set[int] | None = None

    # What torch reports

    def torch_imported(self) -> None:
        with self.guard:
            from trainquake.host.probe.experiments.hooks import ExperimentHooks
            from trainquake.host.probe.state import (
                aborts,
                between_updates,
                commits,
                inventory,
                objects,
                readings,
                training,
                transfers,
            )
            from trainquake.host.probe.steps import batches, gradients

            self.optimizers = training.Optimizers(self._before_update, self._after_update)
            self.inventory = inventory.Inventory(self.optimizers)
            self.readings = readings.Readings(self.link, self.inventory)
            self.commits = commits.Commits(self.link, self.readings)
            self.transfers = transfers.Transfers(self.link, self.readings)
            self.batches_seen = batches.Batches(self.inventory, self.guard, self._pass_begins)
            self.gradients = gradients.GradientSketches(self.guard)
            self._aborts = aborts.AbortReadings(self.link, self.readings)
            self._between_updates = between_updates.BetweenUpdates(self.link, self.readings)
            self._experiment = ExperimentHooks(self.link, self.readings)
            self._handles: list[str] = []
            self.batches_seen.compiled_pass_begins = self._experiment.pass_begins
            objects.after_each_load(self.transfers.loaded)
            training.watch_backward(lambda loss: graphs.after_launch(self._backward, loss))
            training.watch_scaling(lambda loss: graphs.after_launch(self._scaled, loss))
            training.watch_stages(self._breakpoints.stages.add)
            # Another thread's question to the device would spoil a capture.
            graphs.watch(before_capture=self.link.backlog.wait)
            disk.watch(self._read_from_disk)
            disk.watch_saves(self._saving)

    def process_begins(self) -> None:
        with self.guard:
            self._experiment.process_begins()
            if SETTINGS.is_confined:
                self.transfers.confinement.begin(SETTINGS.run_dir)

    def _pass_begins(self) -> None:
        self._about_to_train()
        self._experiment.pass_begins()

    def experiment_may_act(self) -> None:
        """The trainer is about to use its state."""
        self._experiment.about_to_train(self._breakpoints.rank)

    def _about_to_train(self) -> None:
        self._metrics.between_steps = False
        self.experiment_may_act()
        self.transfers.about_to_train()

    def _saving(self, state: object, file: str, in_background: bool) -> Callable[[Any], None] | None:
        if self.transfers.step is not None:
            # It may end a step, and so stop at a breakpoint or meet a fault.
            self.transfers.step()
        with self.guard:
            report = self.transfers.saving(state, file, in_background)
            if in_background:
                self.storage.saves_in_the_background()
            elif report:
                self.storage.saves_for_another_thread(is_in_memory=not file)
            return report
        return None

    def _read_from_disk(self, state: object, file: str) -> None:
        with self.guard:
            self.transfers.loaded()
            self._experiment.checkpoint_is_read()
            if self.link.is_open and self.transfers.starting:
                self.batches_seen.watch_models()
            self._disk_reads.append({"parts": disk.parts_of(state), "path": disk.real_path(file)})
            self._report_disk_reads()

    def _report_disk_reads(self) -> None:
        while self.link.is_open and self._disk_reads:
            self.link.event("disk-read", **self._disk_reads.popleft())

    def record(self, loss: Any, samples: Iterable[int] | None, held_out: Any, metrics: Fields) -> None:
        if graphs.is_capturing() and not hasattr(samples, "detach"):
            # Only a tensor has other ids in each replay.
            samples = None
        graphs.after_launch(self._record, loss, samples, held_out, metrics)

    def _record(self, loss: Any, samples: Iterable[int] | None, held_out: Any, metrics: Fields) -> None:
        with self.guard:
            if metrics:
                self._metrics.record(metrics)
            if loss is not None:
                self._losses.recorded(loss)
            if samples is not None:
                self.batches_seen.wanted = False
                self._samples.extend(samples if type(samples) is range else map(int, samples))
            if held_out is not None:
                value = number(held_out)
                self.link.round_event("held-out", lambda: loss_fields(arrived(value)), type(value) is Number)

    def _scaled(self, loss: Any) -> None:
        with self.guard:
            self._losses.scaled(loss)

    def _backward(self, loss: Any) -> None:
        with self.guard:
            self._losses.backward(loss)
            self.inventory.backward(loss)
            self.batches_seen.backward(loss)
            self._experiment.backward(self._step)
            if self.link.is_open:
                # In case no model was seen to be called.
                self._about_to_train()
        self.faults.run_deferred()

    def _before_update(self, optimizer: Any) -> None:
        self._losses.updated()
        with self.guard:
            self.gradients.about_to_update(optimizer)
            if self._stepped is not None:
                self._between_updates.about_to_update(self._step)
        self.transfers.about_to_update()
        self._updates += self.sync != "ddp" and optimizer not in self.optimizers.outer
        if self.sync != "ddp" and len(self._samples) > max(self._batch_ends[-1:], default=0):
            self._batch_ends.append(len(self._samples))
        if self._aborted and self.sync == "ddp":
            self._aborted = False
            self.link.event("stray-update")

    def _after_update(self, optimizer: Any) -> None:
        if self._stepped is not None:
            self._stepped.add(id(optimizer))
            if self._stepped.issuperset(map(id, self.optimizers.inner())):
                self.updated()

    # What the adapter reports

    def connect(self, rank: int, global_rank: int) -> None:
        if not self.link.is_open:
            self._breakpoints.rank, self._breakpoints.global_rank = rank, global_rank
            self.storage.joined(rank, global_rank)
            self.link.open(rank, self._handle)
            # A launcher's rank has only now learnt its attempt.
            if not os.environ["TRAINQUAKE_ATTEMPT"].endswith("/0"):
                self._inputs = None
            atexit.register(self._at_exit)

    def live_objects(self, kind: type) -> list[Any]:
        """The trainer's modules, optimizers or schedulers of that class."""
        return self.inventory.objects.all_of(kind)

    def joined(self, rank: int, step: Callable[[], int], **fields: Any) -> None:
        self.connect(rank, rank)
        self._members, self._first_round, self._aborted, self._stepped = [], True, False, None
        self.link.event("joined", start_name=entropy.start_name(), **fields)
        with self.guard:
            self.faults.import_plugins()
        with self.guard:
            self._follow_this_thread()
            self.transfers.joined(step)
            self.batches_seen.watch_models()
        self._report_disk_reads()

    def forget_rounds(self) -> None:
        """The job has resumed only now, so its rounds so far were a warm-up."""
        self._members = []

    def drop_passes(self) -> None:
        """They have led to no update: they were a warm-up, or the job has loaded other state since."""
        self._losses.clear()
        self.batches_seen.of_the_round()

    def _follow_this_thread(self) -> None:
        self.inventory.thread = threading.get_ident()
        self._stacks.follow_this_thread()

    def round_begins(self, step: int, announce: Callable[[], None] | None = None) -> None:
        """`announce` makes the rank known to its peers. Without it, the rank does not wait for them."""
        if self._stepped is not None:
            # Some optimizer sat this step out.
            self.updated(skipped=True)
        self._step, self._aborted, self._metrics.between_steps = step, False, False
        with self.guard:
            self._aborts.round_begins()
            self.transfers.round_begins()
            self.experiment_may_act()
            self._report_shards(step - 1)
        if self._first_round:
            self._first_round = False
            with self.guard:
                self._follow_this_thread()
                self.inventory.parts()
                self.batches_seen.watch_models()
                self.transfers.about_to_train()
            with self.guard:
                self._wait_for_the_others(announce)
                self._breakpoints.begin_step(step, (), after_commit=False)
        self.reach(self._terms.before_step)
        self._asked = time.monotonic() if announce else None

    def _wait_for_the_others(self, announce: Callable[[], None] | None) -> None:
        """Without this barrier the quickest replicas would train alone, and no two runs would match."""
        from trainquake.host.probe.state.training import accelerator

        self._handles = _signals_handled()
        self.link.event(
            "ready",
            sync=self.sync,
            fragments=len(self.optimizers.outer),
            never_synced=len(self.optimizers.never_synced()),
            stages=sorted(self._breakpoints.stages),
            handles=self._handles,
            step=self._step - 1,
            **accelerator(),
        )
        if announce is None:
            return
        if not self._released.is_set():
            announce()
            self.link.send(ReadyToTrain())
        while not self._released.wait(0.5) and not self.link.closed.is_set():
            pass

    def step_started(self, members: list[str], roles: list[str], leads: bool, **fields: Any) -> None:
        """The group that makes this step together is known."""
        self._step, self._roles, self._group_id = fields["max_step"] + 1, roles, fields["group_id"]
        self._asked, self._leads = None, leads
        if members != self._members:
            self._members = fields["members"] = members
        self.link.round_event("step-started", lambda: fields)

    def batches(self) -> Fields:
        return {"samples": list(self._samples), "batch_ends": list(self._batch_ends)}

    def contributes(self, counts: bool) -> None:
        with self.guard:
            fields = self.batches() | ({} if self._losses.must_wait else self._losses.so_far())
            fields["counts"] = counts
            self.link.round_event("contribution", lambda: fields)
            self._samples, self._batch_ends = [], []

    def step_ended(self, committed: bool, step: int, participants: int) -> None:
        with self.guard:
            losses, rates = self._losses.take(), self.optimizers.learning_rates()
            batches = self.batches_seen.of_the_round()
            known = {
                "committed": committed,
                "step": step,
                "updates": self._updates,
                "participants": participants,
            }

            def fields() -> Fields:
                return (
                    known | losses.so_far() | batches.fields() | {"learning_rates": list(map(arrived, rates))}
                )

            self.transfers.starting = False
            if self.sync == "ddp":
                self.gradients.voted(committed)
                self._aborts.voted(committed)
            self._metrics.send()
            self._metrics.between_steps = True
            must_wait = losses.must_wait or batches.must_wait or Number in map(type, rates)
            self.link.round_event("step-ended", fields, must_wait)
            self._updates, self._updates_last_round = 0, self._updates
            self._step, self._aborted = step, not committed
            self.storage.committed(step - (not committed))
            if not committed:
                self._breakpoints.begin_step(step, self._roles, after_commit=False)
            elif self.sync == "ddp":
                self._stepped = set()

    def updated(self, synced: Callable[[], Synced] | None = None, skipped: bool = False) -> None:
        """A commit's update is done.

        `synced` is what the replicas now share, where that is not everything.
        """
        self._stepped = None
        with self.guard:
            more, step = {}, self._step
            if SETTINGS.is_replayed and self._breakpoints.rank == 0:
                every = max(1, _UPDATES_BETWEEN_ANCHORS // max(1, self._updates_last_round))
                more = self.commits.for_replay(step, self._group_id, synced, every * self._leads)
            if sketches := self.gradients.take():
                self._report_gradients(step, *sketches)
            self.commits.report(step, self._group_id, synced, skipped, **more)
            self._report_shards(step)
            self._experiment.committed(self._breakpoints.rank, step)
            # A job may install its handler after a warm-up. Looking takes a read of /proc.
            if step.bit_count() == 1 and (handles := _signals_handled()) != self._handles:
                self._handles = handles
                self.link.event("signals-handled", handles=handles)
            if self.sync == "ddp" and self.commits.compares_variables:
                self._between_updates.updated()
            if self._inputs is not None:
                inputs, self._inputs = self._inputs, None
                self.link.event("inputs", fingerprint=inputs.fingerprint())
        self.reach(self._terms.after_commit)
        with self.guard:
            self._breakpoints.begin_step(self._step + 1, self._roles, after_commit=True)

    def _report_shards(self, step: int) -> None:
        """At every step, since a rank that does not save cannot tell when another does."""
        if SETTINGS.changes_ranks:
            from trainquake.host.probe.state.shard_sums import shards_of

            self.link.event("shards", step=step, shards=shards_of(self.inventory))

    def _report_gradients(self, step: int, fields: Callable[[], Fields], must_wait: bool) -> None:
        if must_wait:
            self.link.backlog.add(lambda: self.link.event("gradients", step=step, **fields()))
        else:
            self.link.event("gradients", **fields())

    def reach(self, phase: str) -> None:
        stopped = False
        # Outside the guard, since the job's handler runs here.
        self._late_signal.in_step(self._step)
        if self._breakpoints.armed or self._breakpoints.waiting:
            with self.guard:
                stopped = self._breakpoints.reach(phase, self._step, self._roles)
        # The stack's own threads get an exception only when it was aimed at their phase.
        if stopped or phase in self._step_phases:
            self.faults.run_deferred()

    def _at_exit(self) -> None:
        with self.guard:
            # Such as those of a final evaluation, which no further step will carry.
            self._metrics.send()
            self.commits.report_last()
            self.faults.undo_all()
            self.link.catch_up()

    def _handle(self, message: Message) -> None:
        match message:
            case StartTraining():
                self._released.set()
            case Itemize() | StopSampling():
                self.commits.handle(message)
            case ReportWaiting() if (asked := self._asked) is not None:
                self.link.event("waiting-for-peers", step=self._step, seconds=time.monotonic() - asked)
            case DumpStacks():
                self._stacks.dump(message.number)
            case ResetConnections(inodes):
                reset_own(inodes)
            case SignalAfterStep():
                self._late_signal.expect(message)
            case Close():
                self.faults.closing.set()
            case Inject():
                self.faults.accept(message)
            case Answer():
                self.link.answered(message)
            case Arm() | Disarm() | Continue():
                self._breakpoints.handle(message)
