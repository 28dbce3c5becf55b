"""The controller's loop: from an empty run folder to a closed history."""

from __future__ import annotations

import contextlib
import queue
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

import trainquake
from trainquake.backends.channel import LEASE
from trainquake.backends.local import LocalBackend
from trainquake.errors import BackendError
from trainquake.history import events as ev
from trainquake.history import store
from trainquake.orchestrators.restart import Restart
from trainquake.runner.cluster import Cluster
from trainquake.runner.ending import End, Endings
from trainquake.runner.firing import Firing
from trainquake.runner.host_loss import HostLosses
from trainquake.runner.journal import Journal
from trainquake.runner.watch import Watch
from trainquake.scenario.plan import Plan
from trainquake.wire import Message

_TICK = 0.02


class Progress(Protocol):
    def begin(self, title: str) -> None: ...

    def observe(self, event: ev.Event, watch: Watch) -> None: ...


class Conductor:
    def __init__(self, plan: Plan, folder: Path, progress: Progress | None = None) -> None:
        self._plan = plan
        self._journal = journal = Journal(plan, folder)
        store.write_json(folder / store.PLAN, journal.redactor.plan(plan.model_dump(mode="json")))
        self._cluster = Cluster(plan, folder)
        self._watch = watch = Watch(journal)
        self._host_losses = HostLosses(journal, self._cluster)
        self._firing = Firing(watch, self._cluster, self._host_losses)
        self._orchestrator = Restart(journal.records, self._cluster)
        self._endings = Endings(watch, self._firing, self._orchestrator)
        journal.listeners += [watch.observe, self._firing.observe, self._orchestrator.observe]
        if progress is not None:
            journal.listeners.append(lambda event: progress.observe(event, watch))
        self._waiting: set[int] = set()
        self._released = False

    def conduct(self) -> None:
        """However this ends, the job has been stopped and the history closed."""
        journal = self._journal
        started = datetime.now(UTC).isoformat(timespec="seconds")
        journal.note(ev.RunStarted, format=ev.FORMAT, version=trainquake.__version__, started=started)
        journal.flush()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(journal.close)
            try:
                backend = cleanup.enter_context(contextlib.closing(LocalBackend(self._plan)))
                cleanup.callback(self._stop_everything)
                self._cluster.open(backend)
                self._await_agents()
                self._firing.start()
                self._end(self._loop())
            except BackendError as error:
                self._end(End("error", f"the backend failed: {error}"))
            except Exception as error:
                self._end(End("error", f"the controller failed: {error!r}"))
                raise
            except BaseException:
                self._end(End("interrupted", "the run was interrupted"))
                raise

    def _await_agents(self) -> None:
        while len(self._journal.records.hosts) < len(self._cluster.channels):
            self._receive(_TICK)
            self._check_channels()

    def _loop(self) -> End:
        while True:
            now = self._journal.now()
            self._watch.tick(now)
            self._host_losses.tick(now)
            self._orchestrator.tick(now)
            if end := self._endings.decide(now):
                return end
            self._firing.tick(now)
            self._check_channels()
            self._journal.flush()
            self._receive(min(_TICK, self._firing.next_due - self._journal.now()))

    def _receive(self, seconds: float) -> None:
        """Take messages for that long, or until one comes that may call for action."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while True:
                replica, message = self._cluster.inbox.get(timeout=max(0.0, deadline - time.monotonic()))
                self._handle(replica, message)
                urgent = message.get("type") in ("exited", "listening") or message.get("op") == "hello"
                # A backlog is read first, so that nothing is decided on old news. But not for ever.
                late = time.monotonic() - deadline
                if ((urgent or late > 0) and self._cluster.inbox.empty()) or late > _TICK:
                    return

    def _handle(self, replica: int, message: Message) -> None:
        match message.get("op"):
            case None:
                self._journal.take(message)
            case "log":
                self._journal.log(message["name"], message["text"])
            case "hello":
                self._greet(replica, message)
            case "closed":
                self._closed(replica, message)
            case "waiting":
                self._waiting.add(replica)
                self._release()
            case "reached" if self._journal.records.ending is None:
                self._watch.tick(self._journal.now())
                self._firing.reached(message)
            case "applied":
                self._firing.applied(message["hit"])

    def _greet(self, replica: int, hello: Message) -> None:
        channel = self._cluster.channels[replica]
        host = channel.host
        self._journal.note(
            ev.HostReady,
            name=host.name,
            address=host.address,
            isolated=host.isolated,
            clock_offset=channel.offset,
            versions=hello["versions"],
        )
        self._cluster.greeted(replica, hello["port"])

    def _release(self) -> None:
        replicas = range(self._plan.job.replicas)
        if not self._released and all(r in self._waiting and self._watch.is_up(r) for r in replicas):
            self._released = True
            self._cluster.send_to_replicas({"op": "release"})

    def _closed(self, replica: int, message: Message) -> None:
        if hit := self._host_losses.closed(replica):
            self._firing.applied(hit.fired.hit)
            return
        name, errors = self._cluster.channels[replica].host.name, "; ".join(message["errors"][-3:])
        reason = self._journal.redactor.text(f"the agent on {name} was lost{': ' if errors else ''}{errors}")
        if self._journal.records.ending is None:
            raise BackendError(reason)
        if not message["clean"]:
            self._journal.note(ev.Gap, reason=reason)

    def _check_channels(self) -> None:
        for channel in self._cluster.channels.values():
            if not channel.closing and time.monotonic() - channel.last_heard > LEASE:
                raise BackendError(f"the agent on {channel.host.name} has been silent for {LEASE:g} s")

    def _end(self, end: End) -> None:
        journal = self._journal
        if journal.records.ending is None:
            spawned = end.witness.spawned if end.witness else []
            failed = {each.rank for each in end.witness.exits[:1]} if end.witness else set()
            log = next((each.log for each in spawned if not failed or each.rank in failed), None)
            tail = journal.tail(log) if log else []
            journal.note(ev.Ending, reason=end.reason, detail=journal.redactor.text(end.detail), tail=tail)
            journal.flush()

    def _stop_everything(self) -> None:
        self._cluster.close()
        while not self._cluster.inbox.empty():
            self._handle(*self._cluster.inbox.get())
