"""A scenario: the job, the faults and what to expect."""

from __future__ import annotations

import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, field_validator, model_validator

from trainquake.errors import BadInput
from trainquake.scenario.base import Model
from trainquake.scenario.faults import AnyFault
from trainquake.scenario.places import BACKENDS, Absolute, Docker, Kubernetes, Local, Place, Slurm, Ssh
from trainquake.scenario.values import (
    Count,
    Duration,
    Interval,
    Share,
    Text,
    Whole,
    brief,
    one_of,
    parse_share,
    slug,
)

FORMAT = 1
MAX_REPLICAS = 1024
MAX_ENTRIES = 1000
CHECKS = (
    "faults-landed",
    "quorum-continuity",
    "recovery-time",
    "loss-parity",
    "replica-agreement",
    "blast-radius",
    "peer-heal",
    "data-accounting",
    "exact-replay",
    "resume-parity",
)


def _known_format(value: int) -> int:
    if value != FORMAT:
        raise ValueError(f"this release reads format {FORMAT}, not {brief(value)}; upgrade trainquake")
    return value


def _tolerance(value: object) -> float | str:
    return "auto" if isinstance(value, str) and slug(value) == "auto" else parse_share(value)


def _names_a_function(value: str) -> str:
    if not re.fullmatch(r".+\.py:\w+", value):
        raise ValueError(f'{brief(value)} does not name a function; write "train.py:replayable"')
    return value


Budget = Annotated[
    float, PlainValidator(lambda value: 0.0 if value in (0, "0", "0%") else parse_share(value))
]
Seed = Annotated[Whole, Field(ge=0, lt=2**63 - 100)]
Format = Annotated[int, BeforeValidator(_known_format)]


class Timeouts(Model):
    """Those left out get their defaults in the plan."""

    heartbeat: Interval | None = None
    join: Interval | None = None
    collective: Interval | None = None
    quorum: Interval | None = None
    start: Interval | None = None
    run: Interval | None = None


class MonarchSettings(Model):
    #: After this many restarts on one host, the next failure leads to another host.
    restarts_in_place: Annotated[Whole, Field(ge=0, le=1000)] = 3
    #: How often Monarch looks for dead processes.
    poll: Interval = 0.5
    #: How long a process or a host may be silent. If it is left out, the plan raises it to suit the timeouts.
    patience: Interval = 10.0


class Job(Model):
    """The training job: a built-in `workload`, or your own `command`."""

    workload: Annotated[str, BeforeValidator(lambda v: slug(v) if isinstance(v, str) else v)] | None = None
    command: list[Text] | None = Field(default=None, repr=False)
    #: What paths are relative to, and where a command runs, if that is not the scenario's own folder.
    folder: Text | None = None
    replicas: Annotated[Count, Field(le=MAX_REPLICAS)] = 3
    ranks_per_replica: Annotated[Count, Field(le=MAX_REPLICAS)] | None = None
    min_replicas: Count | None = None
    sync: Annotated[str, one_of(("ddp", "diloco", "local-sgd"), "sync mode")] | None = None
    sync_every: Count | None = None
    duration: Interval | None = None
    steps: Count | None = None
    orchestrator: Annotated[
        str, one_of(("restart", "monarch", "checkpoint-restart", "none"), "orchestrator")
    ] = "restart"
    restart_delay: Duration = 0.0
    monarch: MonarchSettings = Field(default_factory=MonarchSettings)
    digest_every: Count = 1
    #: For checkpoint-restart of a built-in workload.
    checkpoint_every: Count = 10
    checkpoint_folder: Absolute | None = None
    env: dict[str, Text] = Field(default_factory=dict, repr=False)
    options: dict[str, Any] = Field(default_factory=dict)
    timeouts: Timeouts = Field(default_factory=Timeouts)

    @field_validator("command", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return shlex.split(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.env:
            if not name or "=" in name or "\0" in name:
                raise BadInput(f"{brief(name)} cannot be the name of a variable", "env")
        if self.command is None:
            return self
        if not self.command or not self.command[0]:
            raise BadInput('is empty; write for instance ["torchrun", "train.py"]', "command")
        for name in ("workload", "sync", "sync_every", "options"):
            if getattr(self, name):
                raise BadInput("is for built-in workloads only; remove it, or remove command", name)
        return self


class Expect(Model):
    """The budgets that the checks hold the job to."""

    max_stall: Interval = 10.0
    max_recovery: Interval = 30.0
    loss_tolerance: Annotated[float | Literal["auto"], PlainValidator(_tolerance)] = "auto"
    min_participants: Count | None = None
    min_loss_drop: Share | None = None
    baseline: Text | None = None
    #: Shares of the samples trained on.
    max_repeated: Budget | None = None
    max_dropped: Budget | None = None
    #: For exact-replay of a command: "file.py:function".
    replay: Annotated[Text, AfterValidator(_names_a_function)] | None = None
    skip: list[Annotated[str, one_of(CHECKS, "check")]] = Field(default_factory=list)

    @field_validator("skip", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        return value.split(",") if isinstance(value, str) else value

    @field_validator("skip")
    @classmethod
    def _skippable(cls, names: list[str]) -> list[str]:
        if "faults-landed" in names:
            raise ValueError("faults-landed cannot be skipped: without it a pass would mean nothing")
        return names


class Schedule(Model):
    """The table `[schedule]`."""

    #: A fault waits while this many replicas are under a fault or recovering.
    max_down: Count | None = None


class Scenario(Model):
    """A job, the faults to inject and what to expect."""

    format: Format = FORMAT
    name: Annotated[str, Field(min_length=1)] = "scenario"
    description: str = ""
    seed: Seed = 0
    job: Job = Field(default_factory=Job)
    faults: list[AnyFault] = Field(default_factory=list)
    schedule: Schedule = Field(default_factory=Schedule)
    expect: Expect = Field(default_factory=Expect)
    #: The file it was read from. Commands run in that file's folder, and paths are relative to it.
    source: Path | None = None

    @field_validator("faults", mode="before")
    @classmethod
    def _few_enough(cls, value: object) -> object:
        if isinstance(value, dict):
            raise ValueError("write [[faults]], with two brackets, above each fault")
        if isinstance(value, list | tuple) and len(value) > MAX_ENTRIES:
            raise ValueError(
                f"has {len(value):,} entries, and the limit is {MAX_ENTRIES:,}; use every or mtbf"
            )
        return value

    @property
    def folder(self) -> Path:
        own = self.source.absolute().parent if self.source else Path.cwd()
        return own / os.path.expanduser(self.job.folder) if self.job.folder else own

    def given(self) -> dict[str, Any]:
        return {**super().given(), "faults": [fault.given() for fault in self.faults]}


class Profile(Model):
    """Where a job runs, with defaults and budgets that suit the place."""

    format: Format = FORMAT
    backend: Annotated[str, one_of(BACKENDS, "backend")] = "local"
    device: Annotated[str, one_of(("cpu", "rocm", "cuda"), "device")] = "cpu"
    baseline_runs: Annotated[Count, Field(le=10)] = 3
    #: What the suites divide long schedules by, unless `--chaos-time-scale` says otherwise.
    time_scale: Annotated[float, Field(gt=0)] = 1.0
    job: Job = Field(default_factory=Job)
    expect: Expect = Field(default_factory=Expect)
    local: Local = Field(default_factory=Local)
    docker: Docker = Field(default_factory=Docker)
    slurm: Slurm = Field(default_factory=Slurm)
    kubernetes: Kubernetes = Field(default_factory=Kubernetes)
    ssh: Ssh = Field(default_factory=Ssh)

    @model_validator(mode="after")
    def _names_its_backend(self) -> Self:
        # Otherwise a forgotten line would test this machine, and pass.
        tables = [name for name in BACKENDS[1:] if name in self.model_fields_set]
        if tables and "backend" not in self.model_fields_set:
            raise BadInput(
                f'is missing; for [{tables[0]}] to count, write backend = "{tables[0]}" at the top', "backend"
            )
        return self

    @property
    def place(self) -> Place:
        """The table of the backend in use."""
        place: Place = getattr(self, self.backend)
        return place
