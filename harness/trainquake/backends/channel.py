"""The controller's end of the channel to one host's agent."""

from __future__ import annotations

import collections
import contextlib
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from trainquake.backends import Host, boot
from trainquake.backends.deadlines import Overdue, within
from trainquake.backends.streams import Stream
from trainquake.errors import BackendError
from trainquake.host.protocol import Fields, event
from trainquake.host.protocol.connection import encode, in_background, typed
from trainquake.host.protocol.messages import AgentSettings, Close, Goodbye, Hello, Message, Ping, Pong
from trainquake.host.protocol.spool import GREETING, Spool

#: An agent that hears nothing for this long undoes its faults and ends what it started.
LEASE = 60.0
_PING_EVERY = 1.0
#: A host that has said nothing for this long may have news that we lack.
SILENCE = 3 * _PING_EVERY
_FIRST_PINGS = 5


_log = logging.getLogger(__name__)


@dataclass
class ChannelReattached(Message):
    """It had been down since that time, and nothing was lost."""

    since: float


@dataclass
class ChannelClosed(Message):
    #: Whether the agent said goodbye.
    clean: bool
    errors: list[str]


class Channel:
    """Starts the agent. `deliver` gets its messages, timed on this machine's clock, then `ChannelClosed`."""

    def __init__(
        self,
        host: Host,
        deliver: Callable[[Message | Fields], None],
        network_faults: bool = False,
        log: str = "",
    ) -> None:
        self.host = host
        self.last_heard = time.monotonic()
        #: How far the host's clock is ahead of ours.
        self.offset = 0.0
        #: Whether a stream is open, and the agent has answered on it.
        self.attached = False
        #: The backend has taken the host away, so a stream that ends is not dialled again.
        self.is_removed = False
        self._deliver = deliver
        self._network_faults, self._agent_log = network_faults, log
        self._spool = Spool()
        self._stream: Stream | None = None
        self._dialled = self.last_heard
        self._hello: Hello | None = None
        self._booted = self._clean = self._closing = False
        self._errors: list[str] = []
        self._ended = threading.Event()
        self._readings: collections.deque[tuple[float, float]] = collections.deque(maxlen=30)
        self._reader = in_background(self._run)
        in_background(self._renew_lease)

    @property
    def is_heard(self) -> bool:
        return self.attached and time.monotonic() - self.last_heard < SILENCE

    def send(self, message: Message) -> None:
        _log.debug("to %s: %s", self.host.name, message)
        self._spool.put(message)

    def close(self) -> None:
        """Ask the agent to clean up and leave."""
        self._closing = True
        self.send(Close())

    def wait(self, seconds: float) -> None:
        self._reader.join(seconds)
        self.is_removed = True
        self.hang_up()
        self._reader.join(5)

    def hang_up(self) -> None:
        if (stream := self._stream) is not None:
            stream.close()

    def _run(self) -> None:
        try:
            self._converse()
            while self._worth_dialling_again():
                self._converse()
        except Exception as error:
            self._errors = [repr(error)]
        self._ended.set()
        self._deliver(ChannelClosed(self._clean, self._errors))

    def _worth_dialling_again(self) -> bool:
        if self._clean or self.is_removed or not self.host.socket or (self._closing and not self._booted):
            return False
        if any(boot.NO_AGENT in line for line in self._errors) or self.host.end_reason():
            return False
        time.sleep(max(0.0, self._dialled + 0.5 - time.monotonic()))
        return time.monotonic() - self.last_heard < LEASE

    def _converse(self) -> None:
        """Over one stream, for as long as it lasts."""
        host, self._dialled = self.host, time.monotonic()
        opening = encode({"received": self._spool.received})
        if not self._booted:
            settings = AgentSettings(
                len(boot.bundle()),
                LEASE,
                host.address,
                host.interface,
                host.isolated,
                self._network_faults,
                self._agent_log,
                host.owner,
            )
            opening = encode(settings) + boot.bundle() + opening
        arguments = boot.relay_to(host.socket, 0 if self._booted else 20) if host.socket else boot.direct()
        _log.info("opening a stream to %s", host.name)
        try:
            stream = self._stream = within(LEASE / 4, lambda: host.dial(arguments), _discard)
        except Overdue:
            self._errors = [f"a request for a channel had no answer in {LEASE / 4:g} s"]
            return
        except BackendError as error:
            self._errors = [str(error)]
            return
        in_background(_write_if_open, stream, opening)
        noise: collections.deque[str] = collections.deque(maxlen=3)
        for line in _lines(stream):
            if self.attached:
                self._take(line)
            elif line.startswith(GREETING):
                self._attach(stream, json.loads(line.removeprefix(GREETING))["received"])
            elif line.strip():
                noise.append(line.decode(errors="replace").strip())
        self._errors = [*stream.errors] or ([] if self.attached else [*noise])
        self.attached = False
        self._spool.detach()
        stream.close()

    def _attach(self, stream: Stream, received: int) -> None:
        self._spool.attach(lambda data: stream.write(data), received)
        if self._booted:
            self._deliver(ChannelReattached(self.last_heard))
        self._booted = self.attached = True
        self.last_heard = time.monotonic()
        self._ping()

    def _take(self, line: bytes) -> None:
        self.last_heard = time.monotonic()
        try:
            data = _decode(self._spool.take(line))
            if "t" in data:
                data["t"] -= self.offset
            message = typed(data)
        except (ValueError, LookupError, TypeError):
            self._deliver(event("gap", t=self.last_heard, reason="an agent sent a garbled line"))
            return
        if isinstance(message, Hello):
            self._hello = message
        elif isinstance(message, Pong):
            self._spool.acknowledge(message.received)
            self._read_clock(message.sent, message.clock)
            if len(self._readings) < _FIRST_PINGS:
                self._ping()
        elif isinstance(message, Goodbye):
            self._clean = True
            # The agent waits to hear that nothing is missing.
            self._ping()
        else:
            self._deliver(message)
        if self._hello is not None and len(self._readings) >= _FIRST_PINGS:
            hello, self._hello = self._hello, None
            self._deliver(hello)

    def _ping(self) -> None:
        self._spool.aside(Ping(time.monotonic(), self._spool.received))

    def _renew_lease(self) -> None:
        while not self._ended.wait(_PING_EVERY):
            self._ping()
            # A stream can fall silent without ending. One that can be replaced is not given the whole lease.
            patience = LEASE / 4 if self.host.socket and self._booted else LEASE
            if time.monotonic() - max(self.last_heard, self._dialled) > patience:
                if self._stream is not None:
                    self._stream.errors.append(f"it was silent for {patience:g} s")
                self.hang_up()

    def _read_clock(self, sent: float, clock: float) -> None:
        # The host read its clock between our two readings, which bounds the offset on both sides.
        self._readings.append((clock - self.last_heard, clock - sent))
        low, high = min(self._readings, key=lambda bounds: bounds[1] - bounds[0])
        if not low <= self.offset <= high:
            self.offset = (low + high) / 2


def _discard(stream: Stream) -> None:
    stream.close()
    while stream.read():
        pass


def _write_if_open(stream: Stream, data: bytes) -> None:
    with contextlib.suppress(OSError, ValueError):
        stream.write(data)


def _lines(stream: Stream) -> Iterator[bytes]:
    """Whole lines only. The one that a drop cuts short is sent again."""
    held: list[bytes] = []
    while data := stream.read():
        held.append(data)
        if b"\n" in data:
            *lines, rest = b"".join(held).split(b"\n")
            held = [rest]
            yield from lines


def _decode(line: bytes) -> Fields:
    try:
        return msgspec.json.decode(line, type=dict)
    except msgspec.DecodeError:
        # Only the lenient parser takes a trainer's lone surrogates, or a NaN, which is stored as null.
        text = json.dumps(json.loads(line, parse_constant=lambda _: None), ensure_ascii=False)
        return dict(json.loads(text.encode(errors="replace")))
