"""One fault on one victim, as an injector sees it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trainquake.agent.linux import Process
from trainquake.wire import Message

if TYPE_CHECKING:
    from trainquake.agent.network import Network
    from trainquake.agent.probes import Probe
    from trainquake.agent.spawning import Watched


class Missed(Exception):
    """The fault could not be shown to have landed. If its victim was `gone`, it is aimed again."""

    def __init__(self, reason: str, gone: bool = False) -> None:
        super().__init__(reason)
        self.gone = gone


class Report:
    """Tells the history what became of a hit."""

    def __init__(self, request: Message, send: Callable[[Message], None]) -> None:
        self.number: int = request["hit"]
        self.seed: int = request["seed"]
        self.settings: dict[str, Any] = request["settings"]
        duration = self.settings.get("duration", 0.0)
        self.duration: float = math.inf if duration == "forever" else duration
        self._send = send

    def _event(self, type: str, **fields: Any) -> None:
        self._send({"type": type, "t": time.monotonic(), **fields})

    def lands_if_the_rank_dies(self, proof: str) -> None:
        self._send({"op": "if-it-dies", "hit": self.number, "proof": proof})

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
        probes: list[Probe],
        children: list[Watched],
        send: Callable[[Message], None],
        closing: threading.Event,
        network: Network,
    ) -> None:
        super().__init__(request, send)
        self.ranks = [probe.process for probe in probes]
        self.closing = closing
        #: For a network fault: how this host is connected, and who is on the far side.
        self.interface, self.scope = network.interface, network.scope
        self.isolated: bool = request["isolated"]
        self.when_redirected: Callable[[], None] = lambda: None
        self.redirect(request)
        self._due: float = request["due"]
        self._probes = probes
        self._children = children
        self._whole = request["rank"] is None
        self._applied = False

    def redirect(self, request: Message) -> None:
        """Take the far side's addresses. They change when a host there is replaced."""
        self.lighthouse: tuple[str, int] = tuple(request["lighthouse"])
        self.cuts_lighthouse: bool = request["cuts_lighthouse"]
        self.far_replicas: list[str] = request["far_replicas"]
        self.peers = self.far_replicas + [self.lighthouse[0]] * self.cuts_lighthouse
        self.when_redirected()

    def whole_replica(self) -> list[Process]:
        return [process for child in self._children for process in child.family()]

    def processes(self) -> list[Process]:
        """The ranks aimed at; and for a whole replica or the lighthouse, all else that it started."""
        others = self.whole_replica() if self._whole else []
        found = [process for process in dict.fromkeys(self.ranks + others) if process.state()]
        if not found:
            raise Missed("the victim was gone", gone=True)
        return found

    def tell_ranks(self, message: Message) -> None:
        for probe in self._probes:
            probe.connection.send(message)

    def on_time(self) -> float:
        """A timed fault is sent ahead. Its injector prepares, and then waits here. Returns the time."""
        if not self.sleep_until(self._due):
            raise Missed("the host closed first", gone=True)
        return time.monotonic()

    def applied(self) -> None:
        """Lets a rank that waits at a phase go on."""
        if not self._applied:
            self._applied = True
            self._send({"op": "applied", "hit": self.number})

    def sleep_until(self, moment: float) -> bool:
        """False if the run ends first."""
        return not self.closing.wait(None if math.isinf(moment) else max(0.0, moment - time.monotonic()))

    def wait(self, seconds: float, until: Callable[[], object], poll: float = 0.002) -> bool:
        """Whether `until` came true within `seconds`, and before the run's end."""
        deadline = time.monotonic() + seconds
        while not until():
            left = deadline - time.monotonic()
            if left <= 0 or self.closing.wait(min(poll, left)):
                return False
        return True
