"""One fault on one victim, as an injector sees it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trainquake.agent.linux import Process, descendants
from trainquake.wire import Message

if TYPE_CHECKING:
    from trainquake.agent.uplink import Uplink


class Missed(Exception):
    """The fault could not be shown to have landed. If its victim was `gone`, it is aimed again."""

    def __init__(self, reason: str, gone: bool = False) -> None:
        super().__init__(reason)
        self.gone = gone


class Report:
    """Tells the history what became of a hit."""

    def __init__(self, request: Message, event: Callable[..., None]) -> None:
        self.number: int = request["hit"]
        self.settings: dict[str, Any] = request["settings"]
        duration = self.settings.get("duration", 0.0)
        self.duration: float = math.inf if duration == "forever" else duration
        self._event = event

    def landed(self, proof: str, at: float | None = None) -> None:
        at = time.monotonic() if at is None else at
        self._event("fault-landed", hit=self.number, proof=proof, t=at)
        if not self.duration:
            self._event("fault-ended", hit=self.number, proof="", t=at)

    def ended(self, proof: str) -> None:
        self._event("fault-ended", hit=self.number, proof=proof)

    def missed(self, reason: str) -> None:
        self._event("fault-missed", hit=self.number, reason=reason, gone=False)


class Hit(Report):
    """A hit that the agent applies."""

    def __init__(
        self,
        request: Message,
        ranks: list[Process],
        shepherds: list[int],
        uplink: Uplink,
        closing: threading.Event,
    ) -> None:
        super().__init__(request, uplink.event)
        self.ranks = ranks
        self.closing = closing
        self._shepherds = shepherds
        self._uplink = uplink
        self._applied = False

    def processes(self) -> list[Process]:
        """The ranks aimed at; and for a whole replica or the lighthouse, all else that it started."""
        others = descendants(self._shepherds) if self._shepherds else []
        found = [process for process in dict.fromkeys(self.ranks + others) if process.state()]
        if not found:
            raise Missed("the victim was gone", gone=True)
        return found

    def applied(self) -> None:
        """Lets a rank that waits at a phase go on."""
        if not self._applied:
            self._applied = True
            self._uplink.send({"op": "applied", "hit": self.number})

    def wait(self, seconds: float, until: Callable[[], object], poll: float = 0.002) -> bool:
        """Whether `until` came true within `seconds`, and before the run's end."""
        deadline = time.monotonic() + seconds
        while not until():
            left = deadline - time.monotonic()
            if left <= 0 or self.closing.wait(min(poll, left)):
                return False
        return True
