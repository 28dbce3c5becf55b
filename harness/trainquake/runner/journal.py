"""Where everything that happens in a run is written down: the history, the logs and the live records."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import msgspec

from trainquake.agent.tail import last_words
from trainquake.history import store
from trainquake.history.events import AnyEvent, Event, Gap, RunEnded
from trainquake.history.records import Records
from trainquake.runner.secrets import Redactor
from trainquake.scenario.plan import Plan
from trainquake.wire import Message

#: The fields of events that can hold text from a job.
_FREE_TEXT = ("tail", "error", "traceback", "reason", "proof", "detail", "text", "file")
_HAS_FREE_TEXT = {"exited", "crashed", "gap", "fault-landed", "fault-missed", "warned", "saved"}
_TAIL_LINES = 20
#: Converting to the union would work out its tags anew for each event.
_KINDS = {kind.__struct_config__.tag: kind for kind in get_args(AnyEvent)}


class Journal:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self.folder = folder
        self.records = Records(plan)
        self.listeners: list[Callable[[Event], None]] = []
        self.redactor = Redactor.of(plan)
        self._origin = time.monotonic()
        self._history = store.HistoryWriter(folder)
        (folder / store.LOGS).mkdir(exist_ok=True)

    def now(self) -> float:
        return self.time_of(time.monotonic())

    def time_of(self, moment: float) -> float:
        return round(moment - self._origin, 6)

    def note(self, kind: Callable[..., Event], /, **fields: Any) -> None:
        self._add(kind(**{"t": self.now(), **fields}))

    def take(self, message: Message) -> None:
        """Add an event that an agent sent."""
        message["t"] = round(message["t"] - self._origin, 6)
        if message["type"] in _HAS_FREE_TEXT:
            message |= {key: self.redactor.data(message[key]) for key in _FREE_TEXT if key in message}
        try:
            event = msgspec.convert(message, _KINDS.get(message["type"], AnyEvent))
        except msgspec.ValidationError as error:
            event = Gap(t=self.now(), reason=f"a {message['type']} event was malformed: {error}", damage=True)
        self._add(event)

    def log(self, name: str, text: str) -> None:
        with store.naming(path := self.folder / store.LOGS / name), path.open("a", encoding="utf-8") as file:
            file.write(self.redactor.text(text))

    def tail(self, name: str) -> list[str]:
        with contextlib.suppress(OSError), (self.folder / store.LOGS / name).open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - 20_000))
            lines = file.read().decode(errors="replace").splitlines()
            return [f"The end of {store.LOGS}/{name}:", *last_words(lines, _TAIL_LINES)]
        return [f"{store.LOGS}/{name} is empty."]

    def flush(self) -> None:
        self._history.flush()

    def close(self) -> None:
        self.note(RunEnded, events=self._history.count)
        self._history.close()

    def _add(self, event: Event) -> None:
        self._history.append(event)
        self.records.add(event)
        for listener in self.listeners:
            listener(event)
