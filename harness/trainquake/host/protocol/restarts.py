"""What each value of `job.orchestrator` means. Other code asks these questions, and compares no names."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class RestartPolicy:
    #: Whether anything that dies is started again.
    restarts: bool = True
    #: Whether any failure stops every replica, so that state comes back from disk and not from a peer.
    restarts_whole_job: bool = False
    #: Whether Monarch, on the hosts, decides on restarts in the controller's place.
    uses_monarch: bool = False
    #: Whether the job's own launcher does, as torchrun with `--max-restarts`.
    is_the_jobs_own: bool = False
    #: Whether the command starts the services and all the replicas, and not one replica or one node.
    is_launcher: bool = False
    #: Whether a fault on one replica explains the crashes of all, since they fail in its collectives.
    spreads_crashes: bool = False
    #: Whether an attempt that crashes before its first step, with no fault to explain that, is tried again.
    retries_failed_starts: bool = True

    @property
    def heals_from_peers(self) -> bool:
        return self.restarts and not self.restarts_whole_job


#: A stack adapts these to its jobs, in `Terms.restart_policies`.
POLICIES = {
    "restart": RestartPolicy(),
    "monarch": RestartPolicy(uses_monarch=True),
    "checkpoint-restart": RestartPolicy(restarts_whole_job=True),
    "own": RestartPolicy(is_the_jobs_own=True),
    "none": RestartPolicy(restarts=False),
}
