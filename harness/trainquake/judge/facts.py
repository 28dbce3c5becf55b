"""What happened in a run, apart from any verdict, as `result.json` stores it and tests can ask for it."""

from __future__ import annotations

import itertools
import math

import msgspec

from trainquake.history.heals import heal_times
from trainquake.history.timeline import Timeline
from trainquake.history.view import metric_series
from trainquake.host.protocol import Component, is_service
from trainquake.words import few

_MOST_NAMED = 10


class QuorumResult(msgspec.Struct):
    """A stretch of surviving steps with one quorum id and the same members."""

    id: int
    replicas: list[int]
    first_step: int
    last_step: int
    #: Seconds since the run began.
    at: float


class OutsideResult(msgspec.Struct):
    """What the job did outside `{run_dir}`, but for caches. A folder stands for all that is in it."""

    created: list[str] = []
    #: Each older file that it changed, with the path of its private copy. Empty for one that it deleted.
    copies: dict[str, str] = {}

    def lines(self, are_removed: bool = False) -> list[str]:
        groups = {
            "created, for one run only," if are_removed else "created": self.created,
            "changed only its private copy of": [name for name, copy in self.copies.items() if copy],
            "deleted, in its private view only,": [name for name, copy in self.copies.items() if not copy],
        }
        return [
            f"outside {{run_dir}}, the job {did} {few(names, _MOST_NAMED)}"
            for did, names in groups.items()
            if names
        ]


class HealResult(msgspec.Struct):
    replica: int
    rank: int
    #: None if the donor did not report.
    donor: int | None
    step: int
    #: The keys of the state dicts that it was given.
    parts: list[str]
    at: float
    #: In the donor's `state_dict`, in the transfer, and in the healer's `load_state_dict`.
    state_dict_seconds: float | None = None
    transfer_seconds: float | None = None
    load_seconds: float | None = None
    #: Of the tensors that were sent.
    bytes: int | None = None


class StackGroup(msgspec.Struct):
    """Ranks that were found at the same place."""

    ranks: list[str]
    #: What they were doing, as it would follow their names.
    doing: str
    #: The trainer's frames, outermost first; the other threads'; and the flight recorder's last entries.
    stack: list[str]
    threads: list[list[str]]
    collectives: list[str]
    is_waiting: bool


class HangResult(msgspec.Struct):
    #: Who waited for whom, and which timeout they were waiting out.
    summary: str
    groups: list[StackGroup]
    at: float


class DefectResult(msgspec.Struct):
    """A known defect of the stack's that a failure matches."""

    name: str
    symptom: str
    workaround: str
    #: The workaround as Python, if it is short.
    code: str = ""

    def lines(self) -> list[str]:
        said = [f"known defect {self.name}: {self.symptom}", f"workaround: {self.workaround}"]
        return said + [f"    {line}".rstrip() for line in self.code.splitlines()]


#: Results give this as the `replica` of a service, beside its name.
NOT_A_REPLICA = -1


class CrashResult(msgspec.Struct):
    replica: int
    step: int | None
    cause: str
    #: The traceback, or else the end of its log.
    details: list[str]
    #: Whether a fault was aimed at it.
    aimed: bool
    at: float
    service: str | None = None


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
    service: str | None = None


class MetricResult(msgspec.Struct):
    """Of a metric's mean at each surviving step. `least` and `most` are of the finite ones."""

    steps: int
    #: None stands for NaN or infinity.
    last: float | None
    least: float | None
    most: float | None
    not_finite_at: int | None


def quorums(run: Timeline) -> list[QuorumResult]:
    found = []
    for (number, _), group in itertools.groupby(run.surviving, lambda commit: commit.key[:2]):
        first, *rest = group
        replicas = sorted({round_.rank.replica for round_ in first.rounds})
        found.append(QuorumResult(number, replicas, first.step, [first, *rest][-1].step, first.t))
    return found


def heals(run: Timeline) -> list[HealResult]:
    found = []
    for round_ in run.lineage.heals:
        assert round_.healed is not None
        donor, rank = run.lineage.peer_round(round_), round_.rank
        source = donor.rank.replica if donor else None
        found.append(
            HealResult(
                rank.replica,
                rank.joined.rank,
                source,
                round_.started.max_step,
                round_.healed.parts,
                round_.healed.t,
                *heal_times(run, round_)[2:],
            )
        )
    return sorted(found, key=lambda heal: heal.at)


def crashes(run: Timeline) -> list[CrashResult]:
    return [
        CrashResult(
            _number(each.component),
            each.step,
            each.cause,
            each.details,
            each.aimed is not None,
            each.t,
            _service(each.component),
        )
        for each in run.crashes
    ]


def disk_reads(run: Timeline) -> list[DiskReadResult]:
    return [DiskReadResult(each.replica, each.rank, each.parts, each.t) for each in run.records.disk_reads]


def hosts(run: Timeline) -> list[HostResult]:
    loaded: dict[Component | None, dict[str, str]] = {
        rank.replica: rank.ready.versions for rank in run.records.ranks if rank.ready
    }
    return [
        HostResult(
            host.name,
            None if host.component is None else _number(host.component),
            host.gpus,
            host.versions | loaded.get(host.component, {}),
            _service(host.component),
        )
        for host in run.records.hosts
    ]


def outside(run: Timeline) -> OutsideResult:
    end = run.records.closed
    return OutsideResult(end.created, end.copies) if end else OutsideResult()


def metrics(run: Timeline) -> dict[str, MetricResult]:
    found = {}
    for name, by_step in metric_series(run).items():
        finite = {step: value for step, value in by_step.items() if math.isfinite(value)}
        ends = (min(finite.values(), default=None), max(finite.values(), default=None))
        first_bad = min(by_step.keys() - finite.keys(), default=None)
        found[name] = MetricResult(len(by_step), finite.get(max(by_step)), *ends, first_bad)
    return found


def start_seconds(run: Timeline) -> float | None:
    """From the first replica's start. The waits for hosts and for services are not the trainer's doing."""
    starts = [
        (is_service(component), spawned.t)
        for component, attempts in run.records.attempts.items()
        for attempt in attempts.values()
        for spawned in attempt.spawned
    ]
    return max(0.0, run.lineage.commits[0].t - min(starts)[1]) if starts and run.lineage.commits else None


def loss_by_step(run: Timeline) -> dict[int, float]:
    """At the powers of two and at the job's own length, since two runs of a job seldom end at one step."""
    curve, found = run.curve().loss, {}
    length = run.plan.job.steps
    ends = {min(2**power, length or 2**power) for power in range(run.last_step.bit_length() + 1)}
    for end in sorted(end for end in ends if end <= run.last_step):
        losses = [curve[step] for step in range(end // 2 + 1, end + 1) if step in curve]
        if losses and math.isfinite(mean := sum(losses) / len(losses)):
            found[end] = mean
    return found


def _number(component: Component) -> int:
    return component if isinstance(component, int) else NOT_A_REPLICA


def _service(component: Component | None) -> str | None:
    return component if isinstance(component, str) else None
