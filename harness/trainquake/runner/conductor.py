"""The controller's loop: from an empty run folder to a closed history."""

from __future__ import annotations

import contextlib
import queue
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

import trainquake
from trainquake.backends import backend_named
from trainquake.backends.channel import SILENCE
from trainquake.backends.ledger import Ledger
from trainquake.errors import BackendError
from trainquake.history import events as ev
from trainquake.history import store
from trainquake.orchestrators import Orchestrator
from trainquake.orchestrators.checkpoint_restart import CheckpointRestart
from trainquake.orchestrators.monarch import Monarch
from trainquake.orchestrators.restart import Restart
from trainquake.runner.cluster import Cluster
from trainquake.runner.delivery import Delivery
from trainquake.runner.digests import DigestRequests
from trainquake.runner.ending import End, Endings
from trainquake.runner.firing import Firing
from trainquake.runner.host_loss import HostLosses
from trainquake.runner.journal import Journal
from trainquake.runner.spawner import Spawner
from trainquake.runner.watch import Watch
from trainquake.scenario.plan import Plan
from trainquake.wire import LIGHTHOUSE, Message

_TICK = 0.02
#: With this many messages unread, what looks like a stall may be the controller's own.
_BACKLOG = 1000
_URGENT = ("exited", "listening", "hello", "granted", "released", "service", "fault-landed")
#: Whatever takes a host away may have reached its ranks this long before its agent.
_FORERUN = 1.0


class _HostGone(BackendError):
    def __init__(self, reason: str, since: float) -> None:
        super().__init__(reason)
        self.since = since


class _NotUnderstood(Exception):
    """A rank has met a version of the stack that it cannot work with."""


class Progress(Protocol):
    def begin(self, title: str) -> None: ...

    def observe(self, event: ev.Event, watch: Watch) -> None: ...


class Conductor:
    def __init__(self, plan: Plan, folder: Path, progress: Progress | None = None) -> None:
        self._plan = plan
        self._journal = journal = Journal(plan, folder)
        store.write_json(folder / store.PLAN, journal.redactor.plan(plan.model_dump(mode="json")))
        self._cluster = cluster = Cluster(journal)
        self._delivery = Delivery(journal.records, cluster)
        self._watch = watch = Watch(journal)
        self._host_losses = HostLosses(journal, cluster)
        self._firing = Firing(watch, cluster, self._delivery, self._host_losses)
        self._orchestrator = self._orchestrator_for(Spawner(plan, folder, cluster))
        digests = DigestRequests(journal.records, cluster.send_to_replicas)
        self._endings = Endings(watch, self._firing, self._orchestrator, digests, cluster.send_to_replicas)
        journal.listeners += [
            watch.observe,
            self._firing.observe,
            self._orchestrator.observe,
            digests.observe,
        ]
        if progress is not None:
            journal.listeners.append(lambda event: progress.observe(event, watch))
        self._waiting: set[int] = set()
        self._released = False
        #: By replica and host: when and by which signal its agent was told to end, by somebody else.
        self._signalled: dict[tuple[int, int], Message] = {}

    def conduct(self) -> None:
        """However this ends, the job has been stopped and the history closed."""
        journal = self._journal
        started = datetime.now(UTC).isoformat(timespec="seconds")
        journal.note(ev.RunStarted, format=ev.HISTORY_FORMAT, version=trainquake.__version__, started=started)
        journal.flush()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(journal.close)
            try:
                ledger = Ledger(self._plan.profile, journal.folder)
                cleanup.callback(self._sweep, ledger)
                backend = backend_named(self._plan.profile.backend)(self._plan, ledger)
                cleanup.callback(backend.close)
                cleanup.callback(self._stop_everything)
                self._cluster.open(backend)
                self._await_agents()
                self._firing.start()
                self._end(self._loop())
            except _NotUnderstood as error:
                self._end(End("start-failed", str(error)))
            except BackendError as error:
                self._end(End("error", f"the backend failed: {error}", since=getattr(error, "since", None)))
            except Exception as error:
                self._end(End("error", f"the controller failed: {error!r}"))
                raise
            except BaseException:
                self._end(End("interrupted", "the run was interrupted"))
                raise

    def _orchestrator_for(self, spawner: Spawner) -> Orchestrator:
        if self._plan.job.orchestrator == "monarch":
            return Monarch(self._journal, self._cluster, spawner, self._host_losses)
        whole = self._plan.job.orchestrator == "checkpoint-restart"
        return (CheckpointRestart if whole else Restart)(self._journal.records, spawner)

    def _await_agents(self) -> None:
        while not all(map(self._cluster.has_host, range(LIGHTHOUSE, self._plan.job.replicas))):
            self._receive(_TICK)
            self._journal.flush()
        self._watch.began = self._watch.disturbed = self._journal.now()

    def _loop(self) -> End:
        while True:
            now = self._journal.now()
            self._watch.tick(now)
            self._host_losses.tick(now, self._orchestrator.wants_host_since)
            self._orchestrator.tick(now)
            informed = self._cluster.all_are_heard and self._cluster.inbox.qsize() < _BACKLOG
            if end := self._endings.decide(now, informed):
                return end
            self._firing.tick(now)
            self._journal.flush()
            self._receive(min(_TICK, self._firing.next_due - self._journal.now()))

    def _receive(self, seconds: float) -> None:
        """Take messages for that long, or until one comes that may call for action."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while True:
                replica, node, message = self._cluster.inbox.get(
                    timeout=max(0.0, deadline - time.monotonic())
                )
                self._take(replica, node, message)
                urgent = (message.get("type") or message["op"]) in _URGENT
                # A backlog is read first, so that nothing is decided on old news. But not for ever.
                late = time.monotonic() - deadline
                if ((urgent or late > 0) and self._cluster.inbox.empty()) or late > _TICK:
                    return

    def _take(self, replica: int, node: int, message: Message) -> None:
        for each in self._delivery.merge(node, message):
            if "op" in each:
                self._handle(replica, node, each)
            else:
                self._journal.take(each)

    def _handle(self, replica: int, node: int, message: Message) -> None:
        journal, cluster, running = self._journal, self._cluster, self._journal.records.ending is None
        match message["op"]:
            case "log":
                journal.log(message["name"], message["text"])
            case "weights":
                store.write_weights(
                    journal.folder, replica, message["quorum"], message["step"], message["weights"]
                )
            case "pending":
                journal.note(ev.HostPending, replica=replica, reason=journal.redactor.text(message["reason"]))
            case "granted":
                cluster.granted(replica, message["hosts"])
            case "refused" if running:
                raise BackendError(message["reason"])
            case "unfit" if running:
                raise BackendError(f"{cluster.hosts(replica)[node].name} cannot be used: {message['reason']}")
            case "not-understood" if running:
                raise _NotUnderstood(message["reason"])
            case "not-understood":
                journal.note(ev.Gap, reason=journal.redactor.text(message["reason"]))
            case "hello" if not cluster.channels[replica][node].doomed:
                cluster.greeted(replica, node, message)
                self._delivery.redirect()
            case "port" if node == 0:
                cluster.ports[replica] = message["port"]
            case "reattached":
                name, since = cluster.hosts(replica)[node].name, journal.time_of(message["since"])
                journal.note(ev.Reattached, replica=replica, host=name, since=since)
                self._watch.disturbed = journal.now()
            case "signalled" if replica not in self._host_losses:
                self._signalled[replica, node] = message
            case "closed":
                self._closed(replica, node, message)
            case "service":
                self._orchestrator.hear(replica, node, message)
            case "released":
                self._host_losses.released(replica)
            case "waiting":
                self._waiting.add(replica)
                self._release()
            case "reached" if running:
                self._watch.tick(journal.now())
                self._firing.reached(message)
            case "applied":
                self._firing.applied(message["hit"])

    def _release(self) -> None:
        replicas = range(self._plan.job.replicas)
        if not self._released and all(r in self._waiting and self._watch.is_up(r) for r in replicas):
            self._released = True
            self._cluster.send_to_replicas({"op": "release"})

    def _closed(self, replica: int, node: int, message: Message) -> None:
        last, running = self._cluster.closed(replica, node), self._journal.records.ending is None
        channel, signalled = self._cluster.channels[replica][node], self._signalled.get((replica, node))
        heard = self._journal.time_of(channel.last_heard)
        # A host that had fallen silent before we gave it up has taken events with it.
        if replica in self._host_losses and heard > self._host_losses.since(replica) - 2 * SILENCE:
            if last and running and (hit := self._host_losses.closed(replica)):
                self._firing.applied(hit.fired.hit)
            return
        if not running and message["clean"] and not signalled:
            return
        if replica in self._host_losses:
            why = "it had fallen silent before its host was given up"
        else:
            said = f"it got {signalled['signal']}" if signalled else "; ".join(message["errors"][-3:])
            why = channel.host.fate() or said
        reason = self._journal.redactor.text(
            f"the agent on {channel.host.name} was lost{': ' if why else ''}{why}"
        )
        if running:
            # Its ranks' deaths, and how the others fared without them, say nothing about the job.
            since = self._journal.time_of(signalled["t"]) if signalled else heard
            raise _HostGone(reason, max(0.0, since - _FORERUN))
        self._journal.note(ev.Gap, reason=reason)

    def _end(self, end: End) -> None:
        journal = self._journal
        if journal.records.ending is None:
            spawned = end.witness.spawned if end.witness else []
            failed = {each.rank for each in end.witness.exits[:1]} if end.witness else set()
            log = next((each.log for each in spawned if not failed or each.rank in failed), None)
            tail = journal.tail(log) if log else []
            detail, when = (
                journal.redactor.text(end.detail),
                journal.now() if end.since is None else end.since,
            )
            journal.note(ev.Ending, t=when, reason=end.reason, detail=detail, tail=tail)
            journal.flush()

    def _stop_everything(self) -> None:
        self._cluster.close()
        while not self._cluster.inbox.empty():
            self._take(*self._cluster.inbox.get())

    def _sweep(self, ledger: Ledger) -> None:
        try:
            ledger.close()
        except BackendError as error:
            self._journal.note(ev.Warned, text=self._journal.redactor.text(str(error)))
