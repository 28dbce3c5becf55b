"""The names that a training stack defines. Scenarios, the controller and the probe all use these."""

from __future__ import annotations

from dataclasses import dataclass

#: Phases of every stack. The agent sees them, as file operations under the checkpoint folder.
SAVING, LOADING = FILE_PHASES = ("saving", "loading")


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
    #: Whether the job is one group of ranks, which fail and resume together. Its replicas are then its nodes.
    is_one_group: bool = False

    @property
    def replica(self) -> str:
        """What users call a replica."""
        return "node" if self.is_one_group else "replica"

    @property
    def step_phases(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys((self.before_step, self.before_reduce, self.before_commit, self.after_commit))
        )

    @property
    def phases(self) -> tuple[Phase, ...]:
        return *map(Phase, self.step_phases), *self.recovery_phases, *map(Phase, FILE_PHASES)
