"""Reads what the hosts and the backend say, and hands each message to the part that acts on it."""

from __future__ import annotations

import contextlib
import queue
import time

from trainquake.backends.channel import SILENCE, ChannelClosed, ChannelReattached
from trainquake.controller.faults.delivery import Delivery
from trainquake.controller.faults.host_loss import HostLosses
from trainquake.controller.faults.scheduler import FaultScheduler
from trainquake.controller.hosts.bucket import Bucket
from trainquake.controller.hosts.cluster import (
    BackendFailed,
    Cluster,
    HostsAcquired,
    HostsQueued,
    HostsReleased,
)
from trainquake.controller.hosts.network import Mechanisms, Refused
from trainquake.controller.job_state import JobState
from trainquake.controller.orchestrators.base import Orchestrator
from trainquake.controller.probes.starts import Starts
from trainquake.errors import BackendError
from trainquake.history import events as ev
from trainquake.history import store
from trainquake.host.protocol import Component, Fields
from trainquake.host.protocol import messages as msg
from trainquake.scenario.validation import SAY_OWN

TICK = 0.02
#: After one of these the loop comes round at once.
_URGENT = (msg.Hello, msg.FromDaemon, HostsAcquired, HostsReleased, ev.Exited, ev.Listening, ev.FaultLanded)
#: Whatever takes a host away may have reached its ranks this long before its agent.
_RANKS_GO_FIRST = 1.0


class HostGone(BackendError):
    """An agent was lost. From `since` on, the history is no evidence."""

    def __init__(self, reason: str, since: float) -> None:
        super().__init__(reason)
        self.since = since


class StackRefused(Exception):
    """A rank has met a version of the stack that it cannot work with."""

    def __init__(self, reason: str, code: str) -> None:
        super().__init__(reason)
        self.code = code


class Dispatcher:
    def __init__(
        self,
        state: JobState,
        cluster: Cluster,
        delivery: Delivery,
        scheduler: FaultScheduler,
        orchestrator: Orchestrator,
        host_losses: HostLosses,
        mechanisms: Mechanisms,
    ) -> None:
        #: Of a job that has `{bucket}`.
        self.bucket: Bucket | None = None
        self._mechanisms = mechanisms
        self._state, self._journal, self._cluster, self._delivery = state, state.journal, cluster, delivery
        self._scheduler, self._orchestrator, self._host_losses = scheduler, orchestrator, host_losses
        self._ready_to_train: set[Component] = set()
        self._training = False
        self._starts = Starts(state.records)
        self._signalled: dict[tuple[Component, int], msg.Signalled] = {}

    def receive(self, seconds: float) -> None:
        """Take messages for that long, or until one comes that may call for action."""
        deadline, inbox = time.monotonic() + seconds, self._cluster.inbox
        with contextlib.suppress(queue.Empty):
            while True:
                urgent = self._take(*inbox.get(timeout=max(0.0, deadline - time.monotonic())))
                # A backlog is read first, so that nothing is decided on old news. But not for ever.
                late = time.monotonic() - deadline
                if ((urgent or late > 0) and inbox.empty()) or late > TICK:
                    return

    def drain(self) -> None:
        while not self._cluster.inbox.empty():
            self._take(*self._cluster.inbox.get())

    def _take(self, component: Component, node: int, item: msg.Message | Fields) -> bool:
        """Returns whether it is urgent."""
        if isinstance(item, msg.Message):
            self._handle(component, node, item)
            return isinstance(item, _URGENT)
        if self.bucket and item["type"] == "files-left":
            item["files"] |= self.bucket.digests()
        event = self._journal.parse(item)
        for each in self._delivery.merge(node, event):
            self._journal.add(each)
        return isinstance(event, _URGENT)

    def _handle(self, component: Component, node: int, message: msg.Message) -> None:
        journal, cluster, running = self._journal, self._cluster, self._journal.records.ending is None
        match message:
            case msg.LogText(name, text):
                journal.log(name, text)
            case msg.Weights(step, group_id, weights) if isinstance(component, int):
                store.write_weights(journal.folder, component, group_id, step, weights)
            case msg.Dump(name):
                journal.dumps[name] = message
            case msg.BucketRequest() if self.bucket:
                self.bucket.answer(message, cluster.channels[component][node].send)
            case msg.WroteOutside(created, copies):
                journal.outside.created = sorted({*journal.outside.created, *created})
                journal.outside.copies |= copies
            case HostsQueued(reason):
                journal.note(ev.HostPending, component=component, reason=journal.redactor.text(reason))
            case HostsAcquired(hosts, are_more):
                cluster.granted(component, hosts, are_more)
            case HostsReleased():
                self._host_losses.released(component)
            case BackendFailed(reason) if running:
                raise BackendError(reason)
            case msg.HostUnusable(reason) if running:
                raise BackendError(f"{cluster.hosts(component)[node].name} cannot be used: {reason}")
            case msg.UnsupportedStack(reason, code) if running:
                raise StackRefused(reason, code)
            case msg.UnsupportedStack(reason):
                journal.note(ev.Gap, reason=journal.redactor.text(reason))
            case msg.RankIsTaken() if running and self._state.plan.job.terms.has_launchers:
                reason = f"the command starts several replicas, and is taken for one; {SAY_OWN}"
                raise StackRefused(reason, "own-launcher")
            case msg.Hello() if not cluster.channels[component][node].is_removed:
                cluster.greeted(component, node, message)
                if running:
                    self._mechanisms.prepare([cluster.channels[component][node]])
                    self._delivery.redirect()
            case msg.SocketRule():
                self._delivery.pass_on(message)
            case msg.RuleStatus():
                self._delivery.far_sides.heard(cluster.channels[component][node], message)
            case msg.FaultRefused(kind, reason) if running:
                raise Refused(kind, reason)
            case msg.FaultRefused(kind, reason):
                journal.note(ev.Gap, reason=f"{kind} {reason}")
            case msg.NextPort(port) if node == 0:
                cluster.ports[component] = port
            case ChannelReattached(since):
                host = cluster.hosts(component)[node].name
                journal.note(ev.Reattached, component=component, host=host, since=journal.time_of(since))
                self._state.disturbed = journal.now()
            case msg.HeldUp(seconds):
                self._state.held_up(seconds)
            case msg.Signalled() if component not in self._host_losses:
                self._signalled[component, node] = message
            case ChannelClosed():
                self._closed(component, node, message)
            case msg.FromDaemon():
                self._orchestrator.handle(component, node, message)
            case msg.Question(token) if isinstance(component, int):
                cluster.send(component, msg.Answer(token, self._starts.answer(component, message)))
            case msg.ReadyToTrain():
                self._ready_to_train.add(component)
                self._start_training()
            case msg.AtBreakpoint() if running:
                self._state.tick(journal.now())
                self._scheduler.at_breakpoint(component, message)
            case msg.Applied(injection) if self._delivery.is_applied_everywhere(injection):
                self._scheduler.applied(injection)

    def _start_training(self) -> None:
        replicas = range(self._state.plan.job.replicas)
        if not self._training and all(r in self._ready_to_train and self._state.is_up(r) for r in replicas):
            self._training = True
            self._cluster.send_to_replicas(msg.StartTraining())

    def _closed(self, component: Component, node: int, message: ChannelClosed) -> None:
        journal, losses = self._journal, self._host_losses
        last, running = self._cluster.closed(component, node), journal.records.ending is None
        channel, signalled = self._cluster.channels[component][node], self._signalled.get((component, node))
        heard = journal.time_of(channel.last_heard)
        # Its ranks' crashes from then on, and how the others fared without them, say nothing about the job.
        since = max(0.0, (journal.time_of(signalled.t) if signalled else heard) - _RANKS_GO_FIRST)
        if running:
            self._delivery.far_sides.hosts_changed()
        # A host that had fallen silent before we gave it up has taken events with it.
        if component in losses and heard > losses.since(component) - 2 * SILENCE:
            if last and running and (injection := losses.closed(component)):
                self._scheduler.applied(injection.fired.injection)
            return
        if message.clean and ((not running and not signalled) or self._orchestrator.has_finished(since)):
            return
        if component in losses:
            why = "it had fallen silent before its host was given up"
        else:
            said = f"it got {signalled.signal}" if signalled else "; ".join(message.errors[-3:])
            why = channel.host.end_reason() or said
        reason = journal.redactor.text(f"the agent on {channel.host.name} was lost{': ' if why else ''}{why}")
        if running:
            raise HostGone(reason, since)
        journal.note(ev.Gap, reason=reason)
