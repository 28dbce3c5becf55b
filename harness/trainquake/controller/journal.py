"""Where everything that happens in a run is written down: the history, the logs and the live records."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import msgspec

from trainquake.controller.secret_rules import UNFINISHED
from trainquake.controller.secrets import Redactor
from trainquake.history import store
from trainquake.history.events import BY_TAG, Event, Gap, RunEnded, Shards
from trainquake.history.records import Records
from trainquake.host.protocol import Fields, StepEventType
from trainquake.host.protocol.messages import Dump, WroteOutside
from trainquake.host.system.tail import last_words
from trainquake.scenario.plan import Plan

#: The fields of events that can hold text from a job.
_FREE_TEXT = (
    "tail",
    "error",
    "traceback",
    "reason",
    "proof",
    "detail",
    "text",
    "file",
    "path",
    "to",
    "frames",
    "others",
    "report",
    "values",
    "files",
)
_HAS_FREE_TEXT = {
    "exited",
    "crashed",
    "gap",
    "fault-landed",
    "fault-ended",
    "fault-missed",
    "warned",
    "saved",
    "disk-read",
    "file-operation",
    "stacks",
    "metrics",
    "files-left",
}
_TAIL_LINES = 20
_NOT_LOGGED = {
    BY_TAG[tag]
    for tag in (*get_args(StepEventType), "layout", "sent", "healed", "saved", "began", "resumed", "holding")
} | {Shards}
_log = logging.getLogger(__name__)


class Journal:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self.folder = folder
        self.records = Records(plan)
        self.listeners: list[Callable[[Event], None]] = []
        self.redactor = Redactor.of(plan)
        #: All that the agents have reported.
        self.outside = WroteOutside([], {})
        #: The ranks' copies of their state, by name. They are never stored.
        self.dumps: dict[str, Dump] = {}
        self._held_back: dict[str, str] = {}
        self._origin = time.monotonic()
        self._history = store.HistoryWriter(folder)
        (folder / store.LOGS).mkdir(exist_ok=True)

    def now(self) -> float:
        return self.time_of(time.monotonic())

    def time_of(self, moment: float) -> float:
        return round(moment - self._origin, 6)

    def note(self, kind: Callable[..., Event], /, **fields: Any) -> None:
        self.add(kind(**{"t": self.now(), **self._redacted(fields)}))

    def take_over(self, events: Sequence[Event], listener: Callable[[Event], None]) -> None:
        """Go on from another run's events. Only that listener hears of them."""
        for event in events:
            self._history.append(event)
            self.records.add(event)
            listener(event)
        self._origin -= max((event.t for event in events), default=0.0)

    def parse(self, fields: Fields) -> Event:
        """An event that an agent sent, on the run's clock and with no secret in it."""
        fields["t"] = round(fields["t"] - self._origin, 6)
        if fields["type"] in _HAS_FREE_TEXT:
            fields = self._redacted(fields)
        try:
            return msgspec.convert(fields, BY_TAG[fields["type"]])
        except (msgspec.ValidationError, KeyError) as error:
            return Gap(t=self.now(), reason=f"a {fields['type']} event was malformed: {error}", damage=True)

    def _redacted(self, fields: Fields) -> Fields:
        return fields | {key: self.redactor.data(fields[key]) for key in _FREE_TEXT if fields.get(key)}

    def log(self, name: str, text: str) -> None:
        text = self._held_back.pop(name, "") + text
        if key := UNFINISHED.search(text):
            text, self._held_back[name] = text[: key.start()], key[0]
        self._write_log(name, text)

    def _write_log(self, name: str, text: str) -> None:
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
        for name, text in self._held_back.items():
            self._write_log(name, text)
        self.note(RunEnded, events=self._history.count, **self.redactor.data(vars(self.outside)))
        self._history.close()

    def add(self, event: Event) -> None:
        if type(event) not in _NOT_LOGGED:
            _log.debug("%.500r", event)
        self._history.append(event)
        self.records.add(event)
        for listener in self.listeners:
            listener(event)
