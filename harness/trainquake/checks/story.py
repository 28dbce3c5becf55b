"""What happened in a run, apart from any verdict, as `result.json` stores it and tests can ask for it."""

from __future__ import annotations

import itertools

import msgspec

from trainquake.history.timeline import Timeline


class QuorumResult(msgspec.Struct):
    """A stretch of surviving steps with one quorum id and the same members."""

    id: int
    replicas: list[int]
    first_step: int
    last_step: int
    #: Seconds since the run began.
    at: float


class HealResult(msgspec.Struct):
    replica: int
    rank: int
    #: None if the donor did not report.
    donor: int | None
    step: int
    #: The keys of the state dicts that it was given.
    parts: list[str]
    at: float


class DeathResult(msgspec.Struct):
    replica: int
    step: int | None
    cause: str
    #: The traceback, or else the end of its log.
    details: list[str]
    #: Whether a fault was aimed at it.
    aimed: bool
    at: float


class DiskReadResult(msgspec.Struct):
    replica: int
    rank: int
    parts: list[str]
    at: float


class HostResult(msgspec.Struct):
    name: str
    replica: int | None
    gpus: list[str]
    #: Python's and the packages', and those of the GPU libraries that its ranks loaded.
    versions: dict[str, str]


def quorums(run: Timeline) -> list[QuorumResult]:
    found = []
    for (number, _), group in itertools.groupby(run.surviving, lambda commit: commit.key[:2]):
        first, *rest = group
        replicas = sorted({attempt.rank.replica for attempt in first.rounds})
        found.append(QuorumResult(number, replicas, first.step, [first, *rest][-1].step, first.t))
    return found


def heals(run: Timeline) -> list[HealResult]:
    found = []
    for attempt in run.lineage.heals:
        assert attempt.healed is not None
        donor, rank = run.lineage.donor_round(attempt), attempt.rank
        source = donor.rank.replica if donor else None
        found.append(
            HealResult(
                rank.replica,
                rank.joined.rank,
                source,
                attempt.quorum.max_step,
                attempt.healed.parts,
                attempt.healed.t,
            )
        )
    return sorted(found, key=lambda heal: heal.at)


def deaths(run: Timeline) -> list[DeathResult]:
    return [
        DeathResult(each.replica, each.step, each.cause, each.details, each.aimed is not None, each.t)
        for each in run.deaths
    ]


def disk_reads(run: Timeline) -> list[DiskReadResult]:
    return [DiskReadResult(each.replica, each.rank, each.parts, each.t) for each in run.records.disk_reads]


def hosts(run: Timeline) -> list[HostResult]:
    loaded = {rank.replica: rank.ready.versions for rank in run.records.ranks if rank.ready}
    return [
        HostResult(
            host.name,
            host.replica,
            host.gpus,
            host.versions | loaded.get(-1 if host.replica is None else host.replica, {}),
        )
        for host in run.records.hosts
    ]
