"""Hands a replay its rounds. While the job runs they are a forecast, which the final script must confirm."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from trainquake.history.store import HISTORY
from trainquake.history.timeline import Timeline
from trainquake.runs.replay.script import Script, ScriptRound, rounds_of

#: A run that is over by then is replayed afterwards, and left alone until then.
_HEAD_START = 3.0
#: A replica is forgotten this long after it has ended.
_REMEMBERED = 60.0


class Revised(Exception):
    """The run turned out otherwise than what has been replayed."""


class Feed:
    """The rounds of the script at `path`. Until that is written, those of the run in `folder` so far."""

    def __init__(self, path: Path, folder: Path) -> None:
        self._path, self._folder = path, folder
        self._given: list[ScriptRound] = []
        self._last_round: dict[str, int] = {}
        self._may_go_on: set[str] = set()
        self._forgotten: set[str] = set()

    def script(self) -> Script:
        """Waits for the job's end."""
        while not self._is_final(60):
            pass
        return msgspec.json.decode(self._path.read_bytes(), type=Script)

    def __iter__(self) -> Iterator[ScriptRound]:
        next_read = time.monotonic() + _HEAD_START
        while not self._is_final(next_read - time.monotonic()):
            began = time.process_time()
            rounds = self._so_far()
            # Reading takes longer as the history grows, and is held to a tenth of the time.
            # The replay counts towards the pause, so that little is left to replay when the job ends.
            next_read = time.monotonic() + max(0.5, 10 * (time.process_time() - began))
            if len(rounds) > len(self._given):
                yield from self._after_those_given(rounds)
        self._may_go_on = set()
        yield from self._after_those_given(self.script().rounds)

    def is_over(self, replica_id: str) -> bool:
        """Whether that replica has no part in a later round."""
        if replica_id not in self._may_go_on and self._last_round[replica_id] < len(self._given):
            self._forgotten.add(replica_id)
        return replica_id in self._forgotten

    def _is_final(self, patience: float) -> bool:
        deadline = time.monotonic() + patience
        while not (found := self._path.exists()) and time.monotonic() < deadline:
            time.sleep(0.02)
        return found

    def _so_far(self) -> list[ScriptRound]:
        if not (self._folder / HISTORY).exists():
            return []
        run = Timeline.read(self._folder)
        self._may_go_on = {
            rank.joined.replica_id
            for rank in run.records.ranks
            if rank.ended is None or rank.ended.t > run.end - _REMEMBERED
        }
        return rounds_of(run, self._folder, settled_only=True) if run.surviving else []

    def _after_those_given(self, rounds: list[ScriptRound]) -> Iterator[ScriptRound]:
        count = len(self._given)
        self._last_round = {
            part.replica_id: index for index, each in enumerate(rounds) for part in each.parts
        }
        if rounds[:count] != self._given or any(
            self._last_round[replica_id] >= count for replica_id in self._forgotten
        ):
            raise Revised
        for each in rounds[count:]:
            self._given.append(each)
            yield each
