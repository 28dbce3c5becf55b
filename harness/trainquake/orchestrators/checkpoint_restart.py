"""The usual way: on any failure the whole job stops, and starts again from its last checkpoint."""

from __future__ import annotations

from trainquake.history.events import Event, Exited, Vote
from trainquake.orchestrators.restart import Restart
from trainquake.wire import LIGHTHOUSE


class CheckpointRestart(Restart):
    def observe(self, event: Event) -> None:
        super().observe(event)
        if isinstance(event, Exited) and event.replica in self._due.keys() - {LIGHTHOUSE}:
            # Until then the lighthouse would put the dead in a quorum, and the job would fail again.
            forgotten = event.t + self._records.plan.timeout("heartbeat")
            self._due[event.replica] = max(self._due[event.replica], forgotten)
        # A job without torchft would die of the collective that failed.
        if (
            isinstance(event, Vote)
            and not event.committed
            and event.incarnation == self._incarnation[event.replica]
        ):
            self._take_all_down()

    def tick(self, now: float) -> None:
        # They start together, after the last one's delay.
        waiting = self._due.keys() - {LIGHTHOUSE}
        self._due |= dict.fromkeys(waiting, max((self._due[each] for each in waiting), default=now))
        super().tick(now)

    def will_run(self, replica: int) -> bool:
        return super().will_run(replica) and not self._is_stuck()

    def _is_stuck(self) -> bool:
        return any(map(self._crash_loops.is_hopeless, range(self._job.replicas)))

    def _may_start(self, replica: int) -> bool:
        if replica == LIGHTHOUSE:
            return super()._may_start(replica)
        replicas = range(self._job.replicas)
        return all(self._spawner.has_host(each) and not self._running[each] for each in replicas)

    def _take_down(self, replica: int) -> None:
        super()._take_down(replica)
        if replica != LIGHTHOUSE:
            self._take_all_down()

    def _take_all_down(self) -> None:
        for replica in range(self._job.replicas):
            if self._running[replica] and replica not in self._failed:
                super()._take_down(replica)
