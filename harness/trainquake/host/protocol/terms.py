"""The names and rules that a training stack defines, for scenarios, the controller and the probe."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trainquake.host.protocol.restarts import RestartPolicy

#: Phases of every stack. The agent sees them, as file operations under the checkpoint folder.
SAVING, LOADING = FILE_PHASES = ("saving", "loading")
#: The keys that a user has given in a `[job]` table.
JobKeys = Mapping[str, Any]


@dataclass(frozen=True)
class Phase:
    """A point in a rank's work at which a fault can land."""

    name: str
    #: The role that alone reaches it. It is that role's default phase.
    role: str = ""


@dataclass(frozen=True, kw_only=True)
class Terms:
    #: The module that the probe loads in each rank. It has these `TERMS`, and `install(observer)`.
    adapter: str
    #: Processes that the job needs besides its replicas. Each has a host, and can be a fault's target.
    services: tuple[str, ...]
    #: What a replica can be in one step. Each can be a fault's target.
    roles: tuple[str, ...]
    #: Those of a replica that is behind, and so has no state that the job needs.
    roles_behind: tuple[str, ...]
    #: The phases of every step, in order. A rank has no role yet at the first. Two may be the same.
    before_step: str
    before_reduce: str
    before_commit: str
    after_commit: str
    #: Those that are reached only while some replica recovers.
    recovery_phases: tuple[Phase, ...]
    #: The check that fails a job which has died or hung for good.
    continuity_check: str

    #: What users call a replica. The key of `[job]` that counts them is its plural.
    replica: str
    #: What they call the only one, where a number would say nothing.
    sole_replica: str
    #: What reports call the stretches of steps that the same ranks made together.
    stretches: str
    #: The targets that it has besides "random", "all" and "replica", and two examples for a message.
    targets: tuple[str, ...]
    target_examples: tuple[str, str]

    #: The default of `job.timeouts.start`, in seconds.
    start_timeout: float
    #: The keys of `job.timeouts` that decide when a replica is left out.
    membership_timeouts: tuple[str, ...]
    #: How many hosts a replica has, unless that is for the profile to say.
    hosts_per_replica: int | None
    #: Each key that is wrong for this stack, with the problem.
    wrong_keys: Callable[[JobKeys], Iterable[tuple[str, str]]]
    #: The keys that follow from a scenario's own, given the profile's defaults.
    implied_keys: Callable[[JobKeys, JobKeys], JobKeys]

    #: What each value of `job.orchestrator` means.
    restart_policies: Mapping[str, RestartPolicy]
    #: The reasons for a run's end that always mean that its job broke down.
    breakdowns: tuple[str, ...]
    #: Whether a rank reports only once it trains, so that it may finish or crash without a word.
    joins_when_training: bool

    @property
    def has_launchers(self) -> bool:
        """Whether one command can start all of a job's replicas."""
        return any(policy.is_launcher for policy in self.restart_policies.values())

    @property
    def step_phases(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys((self.before_step, self.before_reduce, self.before_commit, self.after_commit))
        )

    @property
    def phases(self) -> tuple[Phase, ...]:
        return *map(Phase, self.step_phases), *self.recovery_phases, *map(Phase, FILE_PHASES)
