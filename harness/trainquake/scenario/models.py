"""A scenario: the job, the faults and what to expect."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, field_validator, model_validator

from trainquake.errors import BadInput
from trainquake.host.adapters import TERMS
from trainquake.host.plugins.registry import IMPORTED
from trainquake.host.protocol.restarts import POLICIES, RestartPolicy
from trainquake.host.protocol.terms import Terms
from trainquake.scenario.backend_configs import (
    BACKENDS,
    BackendConfig,
    DockerConfig,
    KubernetesConfig,
    LocalConfig,
    SlurmConfig,
    SshConfig,
    Words,
)
from trainquake.scenario.base import Model, field_name
from trainquake.scenario.faults import KINDS, AnyFault
from trainquake.scenario.plugins import declared, models_of
from trainquake.scenario.values import (
    Count,
    Duration,
    Interval,
    Share,
    Text,
    Whole,
    brief,
    choose,
    one_of,
    parse_share,
    parsed_by,
    slug,
)
from trainquake.words import suggestion

FORMAT = 1
MAX_REPLICAS = 1024
MAX_ENTRIES = 1000


def _known_format(value: int) -> int:
    if value != FORMAT:
        raise ValueError(f"this release reads format {FORMAT}, not {brief(value)}; upgrade trainquake")
    return value


def _tolerance(value: object) -> float | str:
    return "auto" if isinstance(value, str) and slug(value) == "auto" else parse_share(value)


def _check_name(value: object) -> object:
    """A plug-in's check is not known until its scenario is, so `refuse_unknown_checks` comes later."""
    try:
        return choose(value, IMPORTED.checks, "check")
    except ValueError:
        return slug(value) if isinstance(value, str) else value


def _names_a_function(value: str) -> str:
    if not re.fullmatch(r".+\.py:\w+", value):
        raise ValueError(f'{brief(value)} does not name a function; write "train.py:replayable"')
    return value


def _checkpoint_folder(value: str) -> str:
    if not re.match(r"/|\{run_dir\}(/|$)", value):
        raise ValueError(
            f'{brief(value)} must be an absolute path, or begin with {{run_dir}}, as "{{run_dir}}/ck"'
        )
    return value


def _share_or_zero(value: object) -> float:
    return 0.0 if value in (0, "0", "0%") else parse_share(value)


Budget = Annotated[float, parsed_by(_share_or_zero)]
Seed = Annotated[Whole, Field(ge=0, lt=2**63 - 100)]
Format = Annotated[int, BeforeValidator(_known_format)]


class Timeouts(Model):
    """A job's timeouts, each in seconds or as text such as "1m30s". Those left out get defaults.

    Args:
        heartbeat: The lighthouse drops a replica that has been silent for this long.
        join: How long a quorum waits for a replica that still sends heartbeats.
        collective: A collective between replicas fails after this.
        quorum: A replica gives up waiting for a quorum after this.
        start: The job must commit its first step within this.
        run: The whole run is ended after this, and is inconclusive.
    """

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
    """The training job: a built-in `workload`, or your own `command`. docs/scenarios.md has the defaults.

    Args:
        workload: "tiny-llama" or "titan".
        command: What starts one replica of your own trainer, as a list of words.
        folder: What paths are relative to, and where the command runs.
        replicas: How many copies of the model train together.
        ranks_per_replica: How many processes each replica has.
        min_replicas: The fewest replicas that may go on training.
        sync: "ddp", "diloco" or "local-sgd". For a command, it says what the command does.
        sync_every: For a workload, the updates between two syncs.
        duration: How long the job runs.
        steps: How many steps it makes. Whichever of these two comes first ends it.
        stack: "torchft", or "pytorch" for a command that resumes from its checkpoints and has no torchft.
        nodes: For "pytorch", how many hosts run the command.
        orchestrator: What restarts the job: "restart", "monarch", "checkpoint-restart", "own" or "none".
        restart_delay: The wait before each restart.
        restart_args: For "pytorch", words that are added to the command at a restart that has a checkpoint.
        ranks: For "pytorch", what `{ranks}` stands for at each start. The last serves all later starts.
        restart_when_finished: For "pytorch", whether the job is started once more when it has finished.
        monarch: Monarch's `restarts_in_place`, `poll` and `patience`.
        digest_every: The steps between two digests of a rank's state.
        checkpoint_every: Under "checkpoint-restart", the steps between a workload's checkpoints.
        checkpoint_folder: Where checkpoints go, and storage faults act. It may begin with `{run_dir}`.
        env: Variables for every rank. Here and in `command`, `{secret:NAME}` stands for your variable NAME.
        uses_network: Whether it needs this machine's network, so that local hosts get no namespaces.
        options: The workload's own settings.
        timeouts: A `Timeouts`, or a dict of its keys.
    """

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
    stack: Annotated[str, one_of(TERMS, "stack")] = "torchft"
    nodes: Annotated[Count, Field(le=MAX_REPLICAS)] | None = None
    orchestrator: Annotated[str, one_of(POLICIES, "orchestrator")] = "restart"
    restart_delay: Duration = 0.0
    restart_args: list[Text] = Field(default_factory=list, repr=False)
    ranks: list[Annotated[Count, Field(le=MAX_REPLICAS)]] = Field(default_factory=list)
    restart_when_finished: bool = False
    monarch: MonarchSettings = Field(default_factory=MonarchSettings)
    digest_every: Count = 1
    #: For checkpoint-restart of a built-in workload.
    checkpoint_every: Count = 10
    checkpoint_folder: Annotated[Text, AfterValidator(_checkpoint_folder)] | None = None
    env: dict[str, Text] = Field(default_factory=dict, repr=False)
    uses_network: bool = False
    options: dict[str, Any] = Field(default_factory=dict)
    timeouts: Timeouts = Field(default_factory=Timeouts)

    @field_validator("command", "restart_args", mode="before", json_schema_input_type=str | list[Text])
    @classmethod
    def _split(cls, value: object) -> object:
        return shlex.split(value) if isinstance(value, str) else value

    @field_validator("ranks", mode="before", json_schema_input_type=int | str | list[int])
    @classmethod
    def _listed(cls, value: object) -> object:
        if isinstance(value, str):
            return [number.strip() for number in value.split(",")]
        return [value] if isinstance(value, int) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.env:
            if not name or "=" in name or "\0" in name:
                raise BadInput(f"{brief(name)} cannot be the name of a variable", "env")
        if self.command is None:
            return self
        if not self.command or not self.command[0]:
            raise BadInput('is empty; write for instance ["torchrun", "train.py"]', "command")
        for name in ("workload", "sync_every", "options"):
            if getattr(self, name):
                raise BadInput("is for built-in workloads only; remove it, or remove command", name)
        return self

    @property
    def restart_policy(self) -> RestartPolicy:
        """What `orchestrator` means."""
        return self.terms.restart_policies[self.orchestrator]

    @property
    def is_launcher(self) -> bool:
        """Whether the command starts the services and all the replicas, and not one replica or one node."""
        return self.restart_policy.is_launcher

    def takes(self, placeholder: str) -> bool:
        """Whether the command has that placeholder, such as `seed`."""
        return any(f"{{{placeholder}}}" in word for word in self.words)

    @property
    def words(self) -> list[str]:
        """Those of the command, and those that a restart adds."""
        return [*(self.command or ()), *self.restart_args]

    @property
    def terms(self) -> Terms:
        """The services, roles and phases of the job's stack."""
        return TERMS[self.stack]


class Expect(Model):
    """The budgets that the checks hold the job to. A share is written as 0.02 or "2%".

    Args:
        max_stall: The longest that the job may stand still while enough replicas are able to train.
        max_recovery: The longest that a fault's victim may take to contribute to a step again.
        loss_tolerance: The share by which the loss may differ from the baseline's, or "auto".
        min_participants: The fewest replicas whose gradients may make up a step.
        min_loss_drop: The share by which the loss must fall.
        baseline: The folder of a fault-free run, or a log of TorchTitan's, to compare the loss with.
        run_baseline: "always", or "if-needed": not if relations have proved the updates and the data.
        max_repeated: The share of samples that may be trained on twice.
        max_dropped: The share of samples that may be used and never trained on.
        replay: "file.py:function", which returns the `Replayable` of your own command.
        skip: The names of checks to leave out.
    """

    max_stall: Interval = 10.0
    max_recovery: Interval = 30.0
    loss_tolerance: Annotated[
        float | Literal["auto"], PlainValidator(_tolerance, json_schema_input_type=float | str)
    ] = "auto"
    min_participants: Count | None = None
    min_loss_drop: Share | None = None
    baseline: Text | None = None
    run_baseline: Annotated[str, one_of(("always", "if-needed"), "choice")] = "always"
    #: Shares of the samples trained on.
    max_repeated: Budget | None = None
    max_dropped: Budget | None = None
    #: For exact-replay of a command: "file.py:function".
    replay: Annotated[Text, AfterValidator(_names_a_function)] | None = None
    skip: list[Annotated[str, BeforeValidator(_check_name)]] = Field(default_factory=list)

    @field_validator("skip", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _listed(cls, value: object) -> object:
        return value.split(",") if isinstance(value, str) else value

    @field_validator("skip")
    @classmethod
    def _skippable(cls, names: list[str]) -> list[str]:
        if "faults-landed" in names:
            raise ValueError("faults-landed cannot be skipped: without it a pass would mean nothing")
        return names

    def refuse_unknown_checks(self, of_plugins: Iterable[str]) -> None:
        """Raise `BadInput` if `skip` names a check that is neither built in nor among these."""
        known = dict.fromkeys([*IMPORTED.checks, *of_plugins])
        for index, name in enumerate(self.skip):
            if name not in known:
                raise BadInput(
                    f"unknown check {brief(name)}; {suggestion(name, known)}", f"expect.skip[{index}]"
                )


class Schedule(Model):
    """Limits on the faults as a whole.

    Args:
        max_down: A fault waits while it would put more replicas than this under a fault or in recovery.
    """

    max_down: Count | None = None


class Scenario(Model):
    """A job, the faults to inject and what to expect.

    Args:
        name: What reports call it.
        description: A sentence for the reports.
        seed: Decides random victims and times, and is passed to the job.
        plugins: Python files that declare your own checks and faults.
        job: A `Job`.
        faults: Faults such as `Kill(...)`, or dicts with a `kind`.
        schedule: A `Schedule`.
        expect: An `Expect`.
        source: The file that it was read from, whose folder paths are relative to.
        format: The version of the scenario format, which is 1.
    """

    format: Format = FORMAT
    name: Annotated[str, Field(min_length=1)] = "scenario"
    description: str = ""
    seed: Seed = 0
    plugins: Words = Field(default_factory=list)
    job: Job = Field(default_factory=Job)
    faults: list[AnyFault] = Field(default_factory=list)
    schedule: Schedule = Field(default_factory=Schedule)
    expect: Expect = Field(default_factory=Expect)
    #: The file it was read from. Commands run in that file's folder, and paths are relative to it.
    source: Path | None = None

    def __init__(self, /, **given: Any) -> None:
        __tracebackhide__ = True
        # The plug-ins come first, since the other keys may name their faults and checks.
        head = {key: value for key, value in given.items() if field_name(key) in ("plugins", "job", "source")}
        files = []
        if "plugins" in map(field_name, head):
            super().__init__(**head)
            files = self.plugin_files
        # Without a source, a test's fixture may yet say which folder the paths are relative to.
        at_hand = [path for path in files if self.source or path.exists()]
        found = declared(at_hand)
        with KINDS.including(models_of(found)):
            super().__init__(**given)
        if at_hand == files:
            self.expect.refuse_unknown_checks(found.checks)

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
        """What paths are relative to, and where commands run."""
        own = self.source.absolute().parent if self.source else Path.cwd()
        return own / os.path.expanduser(self.job.folder) if self.job.folder else own

    @property
    def plugin_files(self) -> list[Path]:
        """The paths of `plugins`."""
        return [self.folder / os.path.expanduser(name) for name in self.plugins]

    def given(self) -> dict[str, Any]:
        return {**super().given(), "faults": [fault.given() for fault in self.faults]}


class Profile(Model):
    """Where a job runs, with defaults and budgets that suit the place.

    Args:
        backend: "local", "docker", "slurm", "kubernetes" or "ssh".
        device: "cpu", "rocm" or "cuda".
        baseline_runs: How many fault-free runs may be made to measure the loss's spread.
        time_scale: What the suites divide their long schedules by.
        job: Defaults for every scenario's `Job`.
        expect: Defaults for every scenario's `Expect`.
        local, docker, slurm, kubernetes, ssh: That backend's settings, as in docs/backends.md.
        format: The version of the profile format, which is 1.
    """

    format: Format = FORMAT
    backend: Annotated[str, one_of(BACKENDS, "backend")] = "local"
    device: Annotated[str, one_of(("cpu", "rocm", "cuda"), "device")] = "cpu"
    baseline_runs: Annotated[Count, Field(le=10)] = 3
    #: What the suites divide long schedules by, unless `--chaos-time-scale` says otherwise.
    time_scale: Annotated[float, Field(gt=0)] = 1.0
    job: Job = Field(default_factory=Job)
    expect: Expect = Field(default_factory=Expect)
    local: LocalConfig = Field(default_factory=LocalConfig)
    docker: DockerConfig = Field(default_factory=DockerConfig)
    slurm: SlurmConfig = Field(default_factory=SlurmConfig)
    kubernetes: KubernetesConfig = Field(default_factory=KubernetesConfig)
    ssh: SshConfig = Field(default_factory=SshConfig)
    #: The folder of the file that it was read from.
    _folder: Path | None = None
    _file: Path | None = None

    @model_validator(mode="after")
    def _names_its_backend(self) -> Self:
        # Otherwise a forgotten line would test this machine, and pass.
        tables = [name for name in BACKENDS if name != "local" and name in self.model_fields_set]
        if tables and "backend" not in self.model_fields_set:
            raise BadInput(
                f'is missing; for [{tables[0]}] to count, write backend = "{tables[0]}" at the top', "backend"
            )
        return self

    @property
    def backend_config(self) -> BackendConfig:
        """The table of the backend in use."""
        config: BackendConfig = getattr(self, self.backend)
        return config
