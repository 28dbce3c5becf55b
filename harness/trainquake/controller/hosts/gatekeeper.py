"""Has each host guard the job's ports, and tells each which other hosts are the run's."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from trainquake.backends.channel import Channel, ChannelClosed
from trainquake.host.network import ADMISSION
from trainquake.host.protocol import Fields
from trainquake.host.protocol.messages import Admit, Admitted, Expel, GuardPorts, Hello, Message, PortsGuarded

Deliver = Callable[[Message | Fields], None]


@dataclass
class _GuardedHost:
    channel: Channel
    deliver: Deliver
    hello: Hello | None = None
    ports: list[int] | None = None
    #: What the other hosts are told of it, once both of those are known.
    admit: Admit | None = None
    #: The hosts that have yet to say that they admit it.
    awaited: set[int] = field(default_factory=set)
    is_ready: bool = False


class Gatekeeper:
    """A host's `Hello` is held back until every other admits it, so that nothing starts there too soon."""

    def __init__(self, libraries: dict[str, bytes]) -> None:
        self._request = GuardPorts({name: library.hex() for name, library in libraries.items()})
        self._hosts: dict[int, _GuardedHost] = {}
        self._numbers = itertools.count()
        # Each channel delivers on a thread of its own.
        self._lock = threading.Lock()

    def open(self, start: Callable[[Deliver], Channel], deliver: Deliver) -> Channel:
        """Start a channel, whose messages reach `deliver` through this."""
        if not self._request.libraries:
            return start(deliver)
        number = next(self._numbers)

        def hear(message: Message | Fields) -> None:
            if isinstance(message, Hello | PortsGuarded | Admitted | ChannelClosed):
                with self._lock:
                    self._take(number, message)
            if not isinstance(message, Hello | PortsGuarded | Admitted):
                deliver(message)

        with self._lock:
            channel = start(hear)
            channel.send(self._request)
            self._hosts[number] = _GuardedHost(channel, deliver)
        return channel

    def _take(self, number: int, message: Message) -> None:
        host = self._hosts[number]
        match message:
            case Hello():
                host.hello = message
            case PortsGuarded(ports):
                host.ports = ports
            case Admitted(admitted) if admitted in self._hosts:
                self._hosts[admitted].awaited.discard(number)
            case ChannelClosed():
                self._remove(number)
        if isinstance(message, Hello | PortsGuarded) and host.hello and host.ports is not None:
            host.admit = Admit(number, host.hello.address, host.hello.aliases, host.ports)
            self._introduce(number, host.admit)
        for waiting in self._hosts.values():
            if waiting.hello and waiting.admit and not (waiting.awaited or waiting.is_ready):
                waiting.is_ready = True
                waiting.deliver(waiting.hello)

    def _introduce(self, number: int, admit: Admit) -> None:
        if ADMISSION not in self._request.libraries:
            return
        newcomer = self._hosts[number]
        for other_number, other in self._hosts.items():
            if other.admit and not other.channel.is_removed:
                other.channel.send(admit)
                newcomer.awaited.add(other_number)
                if other is not newcomer:
                    newcomer.channel.send(other.admit)

    def _remove(self, number: int) -> None:
        del self._hosts[number]
        for other in self._hosts.values():
            other.awaited.discard(number)
            if ADMISSION in self._request.libraries:
                other.channel.send(Expel(number))
