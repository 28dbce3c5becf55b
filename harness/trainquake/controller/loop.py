"""The controller's loop: from an empty run folder to a closed history."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from trainquake.backends import HostSource, backend_named, reaper
from trainquake.backends.ledger import Ledger
from trainquake.controller.dispatch import TICK, Dispatcher, HostGone, StackRefused
from trainquake.controller.ending import End, Endings
from trainquake.controller.faults.delivery import Delivery
from trainquake.controller.faults.host_loss import HostLosses
from trainquake.controller.faults.scheduler import FaultScheduler
from trainquake.controller.hosts import storage
from trainquake.controller.hosts.bucket import Bucket
from trainquake.controller.hosts.cluster import Cluster
from trainquake.controller.hosts.guard import guard_request
from trainquake.controller.hosts.network import HostLacks, Mechanisms, Refused
from trainquake.controller.job_state import JobState
from trainquake.controller.journal import Journal
from trainquake.controller.orchestrators import orchestrator_for
from trainquake.controller.orchestrators.spawner import Spawner
from trainquake.controller.probes.digests import DigestRequests
from trainquake.controller.probes.mismatches import refuse_another_job
from trainquake.controller.probes.stack_dumps import StackRequests
from trainquake.controller.progress import Progress
from trainquake.errors import BackendError
from trainquake.history import events as ev
from trainquake.history import store
from trainquake.host import __version__
from trainquake.host.protocol import LAUNCHER_LOG, LOG_FORMAT
from trainquake.host.protocol.messages import DiscardNewFiles, Dump
from trainquake.scenario.plan import Plan

#: With this many messages unread, what looks like a stall may be the controller's own.
_BACKLOG = 1000
_log = logging.getLogger(__name__)


@dataclass
class Setup:
    """What a command that makes many runs adds to a plan."""

    #: What `{run_dir}` stands for, if that is not in the run's folder.
    run_dir: Path | None = None
    #: The history so far, of a job whose files are in that folder. The job is started again.
    earlier: Sequence[ev.Event] = ()
    #: Fields of `WatchStorage`.
    recording: dict[str, Any] = field(default_factory=dict)
    #: More variables for the job.
    env: dict[str, str] = field(default_factory=dict)
    #: Whether a launcher may start fewer replicas than the plan has.
    counts_replicas: bool = False
    #: Whether it is one of many runs, which must not find what the job leaves outside its folder.
    is_a_try: bool = False
    #: What an earlier run has left outside its folder, and this one is not to find.
    hidden: list[str] = field(default_factory=list)
    #: Whether a job that saves a checkpoint outside `{run_dir}` is refused.
    is_confined: bool = False
    #: Copies of the ranks' state, for the plan's repairs.
    dumps: Sequence[Dump] = ()
    #: The `time.monotonic()` at which the run is stopped, however far it has come.
    deadline: float = math.inf
    #: Hosts that it has already, in place of new ones from its backend.
    allocation: HostSource | None = None


class Controller:
    def __init__(
        self, plan: Plan, folder: Path, progress: Progress | None = None, setup: Setup | None = None
    ) -> None:
        self._plan, self._setup = plan, setup or Setup()
        self._run_dir = self._setup.run_dir or folder / store.JOB
        self._journal = journal = Journal(plan, folder)
        store.write_json(folder / store.PLAN, journal.redactor.plan(plan.model_dump(mode="json")))
        self._cluster = cluster = Cluster(journal)
        delivery = Delivery(journal.records, cluster)
        self._state = state = JobState(journal)
        started = datetime.now(UTC).isoformat(timespec="seconds")
        journal.note(ev.RunStarted, format=ev.HISTORY_FORMAT, version=__version__, started=started)
        journal.take_over(self._setup.earlier, state.observe)
        self._host_losses = losses = HostLosses(journal, cluster)
        self._scheduler = scheduler = FaultScheduler(state, cluster, delivery, losses)
        self._orchestrator = orchestrator = orchestrator_for(
            journal,
            cluster,
            Spawner(
                journal.records, folder, self._run_dir, cluster, self._setup.env, self._setup.is_confined
            ),
            losses,
            self._setup.counts_replicas,
        )
        digests = DigestRequests(journal.records, cluster.send_to_replicas)
        self._endings = Endings(
            state, scheduler, orchestrator, digests, cluster.send_to_replicas, self._setup.deadline
        )
        self._stack_dumps = StackRequests(state, cluster)
        self._mechanisms = Mechanisms(plan, cluster.channels)
        self._dispatcher = Dispatcher(
            state, cluster, delivery, scheduler, orchestrator, losses, self._mechanisms
        )
        journal.listeners += [state.observe, scheduler.observe, orchestrator.observe, digests.observe]
        journal.listeners.append(functools.partial(refuse_another_job, journal.records))
        if progress is not None:
            journal.listeners.append(lambda event: progress.observe(event, state))

    @property
    def dumps(self) -> list[Dump]:
        """Those that the plan's experiment has asked for."""
        return list(self._journal.dumps.values())

    def run(self) -> None:
        """However this ends, the job has been stopped and the history closed."""
        journal = self._journal
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(_logging_to(journal.folder / store.LOGS / "controller.log"))
            journal.flush()
            cleanup.callback(journal.close)
            try:
                guard = None
                self._run_dir.mkdir(exist_ok=True)
                if self._plan.job.command:
                    request = guard_request(self._plan, journal.folder, self._run_dir, self._setup.hidden)
                    guard = cleanup.enter_context(request)
                if self._plan.job.takes("bucket"):
                    self._dispatcher.bucket = cleanup.enter_context(contextlib.closing(Bucket(self._run_dir)))
                backend = self._setup.allocation or self._open_the_backend(cleanup)
                cleanup.callback(self._stop_everything)
                if watch := storage.watch_request(self._plan, self._run_dir, self._setup.recording):
                    self._cluster.send_to_replicas(watch)
                for dump in self._setup.dumps:
                    self._cluster.send_to_replicas(dump)
                self._cluster.open(backend, guard)
                self._await_agents()
                self._mechanisms.choose()
                self._scheduler.start()
                self._end(self._loop())
                self._stack_dumps.at_the_end()
                while self._stack_dumps.are_awaited(journal.now()):
                    self._dispatcher.receive(TICK)
            except StackRefused as error:
                self._end(End("start-failed", str(error), code=error.code))
            except Refused as error:
                self._end(End("error", str(error), code=f"refused:{error.kind}"))
            except BackendError as error:
                since = error.since if isinstance(error, HostGone) else None
                code = f"host-lacks:{error.kind}" if isinstance(error, HostLacks) else ""
                self._end(End("error", f"the backend failed: {error}", since=since, code=code))
            except Exception as error:
                self._end(End("error", f"the controller failed: {error!r}"))
                raise
            except BaseException:
                self._end(End("interrupted", "the run was interrupted"))
                raise

    def _open_the_backend(self, cleanup: contextlib.ExitStack) -> HostSource:
        ledger = Ledger(self._plan.profile, self._journal.folder)
        cleanup.callback(self._sweep, ledger)
        backend = backend_named(self._plan.profile.backend)(self._plan, ledger)
        cleanup.callback(backend.close)
        return backend

    def _await_agents(self) -> None:
        while not all(map(self._cluster.has_host, self._cluster.first_components)):
            self._cluster.check_awaited()
            self._dispatcher.receive(TICK)
            self._journal.flush()
        self._state.began = self._state.disturbed = self._journal.now()
        _log.info("every host has answered; starting the job")

    def _loop(self) -> End:
        while True:
            now = self._journal.now()
            self._cluster.check_awaited()
            self._state.tick(now)
            self._host_losses.tick(now, self._orchestrator.wants_host_since)
            self._orchestrator.tick(now)
            informed = self._cluster.all_are_heard and self._cluster.inbox.qsize() < _BACKLOG
            if end := self._endings.decide(now, informed):
                return end
            self._scheduler.tick(now)
            self._stack_dumps.tick(now)
            self._journal.flush()
            self._dispatcher.receive(min(TICK, self._scheduler.next_due - self._journal.now()))

    def _end(self, end: End) -> None:
        journal = self._journal
        if journal.records.ending is not None:
            return
        spawned = end.culprit.spawned if end.culprit else []
        failed = {each.rank for each in end.culprit.exits[:1]} if end.culprit else set()
        log = next((each.log for each in spawned if not failed or each.rank in failed), None)
        if self._plan.job.is_launcher and end.reason in ("start-failed", "stalled", "job-died"):
            log = LAUNCHER_LOG
        journal.note(
            ev.Ending,
            t=journal.now() if end.since is None else end.since,
            reason=end.reason,
            detail=journal.redactor.text(end.detail),
            tail=journal.tail(log) if log else [],
            code=end.code,
        )
        journal.flush()

    def _stop_everything(self) -> None:
        _log.info("stopping the job")
        if self._setup.is_a_try and self._cluster.guard:
            # A fault may have cut a file of a cache short.
            discard = DiscardNewFiles(keeps_caches=not self._plan.faults)
            for component in self._plan.components:
                self._cluster.send(component, discard)
        self._cluster.close()
        self._dispatcher.drain()

    def _sweep(self, ledger: Ledger) -> None:
        try:
            ledger.close(reaper.sweep)
        except BackendError as error:
            self._journal.note(ev.Warned, text=self._journal.redactor.text(str(error)))


@contextlib.contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Keep the log in the run folder, if the `trainquake` logger has been turned on."""
    logger, handler = logging.getLogger("trainquake"), logging.FileHandler(path, encoding="utf-8", delay=True)
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()
