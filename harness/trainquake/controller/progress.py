"""A run's progress as text: live in a terminal, and as plain lines in a log."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Protocol

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from trainquake.controller.job_state import JobState
from trainquake.history import events as ev
from trainquake.report.text import printable
from trainquake.stacks import stack_of
from trainquake.words import counted, exit_status, seconds


class Progress(Protocol):
    def begin(self, title: str) -> None: ...

    def observe(self, event: ev.Event, state: JobState) -> None: ...


class Lines:
    """A line for each thing that happens, and the job's status now and then."""

    status_every = 10.0

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._title = ""
        self._status_at = 0.0

    def begin(self, title: str) -> None:
        self._title, self._status_at = title, time.monotonic()
        self._write(printable(f"starting {title}"))

    def observe(self, event: ev.Event, state: JobState) -> None:
        if line := _describe(event, state):
            self._write(printable(f"{event.t:8.2f} s  {line}"))
        if time.monotonic() - self._status_at >= self.status_every:
            self._status_at = time.monotonic()
            healthy = (
                f"{len(state.healthy())} of {state.plan.job.replicas} {state.plan.job.terms.replica}s healthy"
            )
            self.show_status(
                event.t, f"step {state.step}, {healthy}, {counted(len(state.records.injections), 'fault')}"
            )

    def show_status(self, t: float, status: str) -> None:
        self._write(f"{t:8.2f} s  {status}")

    def close(self) -> None:
        pass


class LiveLines(Lines):
    """The same lines, above a status that keeps moving."""

    status_every = 0.1

    def __init__(self, out: Console) -> None:
        super().__init__(out.print)
        self._spinner = Spinner("dots")
        self._live = Live(self._spinner, console=out, transient=True, refresh_per_second=8)
        self._live.start()

    def begin(self, title: str) -> None:
        super().begin(title)
        self.show_status(0, "starting")

    def show_status(self, t: float, status: str) -> None:
        self._spinner.update(text=Text(printable(f"{self._title}: {status} ({t:.0f} s)")))

    def close(self) -> None:
        self._live.stop()


def _describe(event: ev.Event, state: JobState) -> str:
    name = state.plan.name_of(getattr(event, "component", getattr(event, "replica", 0)))
    if state.records.ending is not None:
        return ""
    match event:
        case ev.ClockStarted() if state.plan.faults:
            return stack_of(state.plan).announce(event)
        case ev.HostPending():
            return f"{name} waits for a host: {event.reason}"
        case ev.HostGranted() if (waited := event.t - state.records.host_waits[event.component][-1][0]) > 1:
            return f"{name} has a host, after {seconds(waited)}"
        case ev.Reattached():
            return f"the channel to {event.host} is back, after {seconds(event.t - event.since)}"
        case ev.Noticed(acted=True):
            return f"Monarch noticed that {name} has failed"
        case ev.Escalated():
            return f"Monarch gives up the host of {name}: {event.reason}"
        case ev.FaultLanded():
            injection = state.records.injections[event.injection]
            return f"{injection.label} landed at step {injection.fired.step}"
        case ev.FaultMissed():
            return f"{state.records.injections[event.injection].label} missed: {event.reason}"
        case ev.Exited(requested=False):
            return f"{name} ended" + f": {exit_status(event.code)}" * event.known
        case ev.Spawned(attempt=0) if state.plan.job.is_launcher and not event.rank:
            return f"found {name}"
        case ev.Spawned() if event.attempt and not event.rank:
            return f"{name} restarted ({'warm' if event.warm else 'cold'})"
        case ev.Resumed(replica=0, rank=0):
            return stack_of(state.plan).announce(event)
        case ev.Healed(rank=0):
            return f"{name} healed"
    return ""
