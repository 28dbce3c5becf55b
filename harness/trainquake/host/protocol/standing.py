"""The messages that stay in force, which a new host or a restarted rank has to be told again."""

from __future__ import annotations

from collections.abc import Iterator

from trainquake.host.protocol.messages import (
    Arm,
    AwaitLauncher,
    Disarm,
    Dump,
    InstallInterposer,
    InstallPlugin,
    KeepPythonPath,
    Message,
    StartTraining,
    WatchStorage,
)


class StandingMessages:
    def __init__(self) -> None:
        self._for_good: list[Message] = []
        self._breakpoints: dict[int, Arm] = {}

    def note(self, message: Message) -> None:
        if isinstance(message, Arm):
            self._breakpoints[message.occurrence] = message
        elif isinstance(message, Disarm):
            self._breakpoints.pop(message.occurrence, None)
        elif isinstance(
            message,
            AwaitLauncher
            | Dump
            | InstallInterposer
            | InstallPlugin
            | KeepPythonPath
            | StartTraining
            | WatchStorage,
        ):
            self._for_good.append(message)

    def __iter__(self) -> Iterator[Message]:
        return iter([*self._breakpoints.values(), *self._for_good])
