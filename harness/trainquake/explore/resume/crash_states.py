"""Builds what a crash at each file operation would have left, from one run that recorded its saves.

A try puts the folder back to such a state, takes the history up to that moment, and starts the job again.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainquake.explore.resume import tries
from trainquake.explore.resume.survey import is_of_a_save
from trainquake.history import events as ev
from trainquake.history import store
from trainquake.host.storage import snapshots


@dataclass
class CrashState:
    attempt: tries.Try
    operation: ev.FileOperation
    snapshot: snapshots.Snapshot
    recording: Recording

    @property
    def key(self) -> tuple[str, int]:
        """Equal for states that get the same verdict. The step decides how far back the job may go."""
        return snapshots.fingerprint(self.snapshot), self.operation.step

    def history(self) -> list[ev.Event]:
        """Up to the crash, and the crash itself."""
        t, fault = self.operation.t, self.attempt.faults[0]
        events = [each for each in self.recording.events if each.t <= t]
        rank = self.operation.rank if fault.aim.rank is not None else None
        proof = "the folder was put back to what this fault leaves, as recorded in a run without it"
        ranks = {each.rank for each in events if isinstance(each, ev.Joined)}
        return [
            *events,
            ev.FaultFired(
                t=t, injection=0, occurrence=0, component=0, attempt=0, rank=rank, step=self.operation.step
            ),
            ev.FaultLanded(t=t, injection=0, proof=proof),
            ev.FaultEnded(t=t, injection=0, proof=""),
            *(ev.RankEnded(t=t, replica=0, attempt=0, rank=each, clean=False) for each in ranks),
            ev.Exited(t=t, component=0, attempt=0, rank=None, code=-9, requested=False),
        ]


class Recording:
    def __init__(self, run_folder: Path, snapshot_folder: Path, rank: int) -> None:
        self.store = snapshots.SnapshotStore(str(snapshot_folder))
        own = (ev.RunStarted, ev.Ending, ev.RunEnded)
        self.events = [each for each in store.read_history(run_folder) if not isinstance(each, own)]
        self._rank = rank

    def states(self, kind: str) -> Iterator[CrashState]:
        for each in self.events:
            if isinstance(each, ev.FileOperation) and each.global_rank == self._rank and is_of_a_save(each):
                snapshot = self.store.read(snapshots.name_of(kind, each.step, each.number))
                if snapshot is not None:
                    yield CrashState(tries.crash_point(kind, each), each, snapshot, self)
