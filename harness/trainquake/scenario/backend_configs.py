"""A profile's table for each backend."""

from __future__ import annotations

import os
import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from trainquake.errors import BadInput
from trainquake.scenario.base import Model
from trainquake.scenario.values import Count, Interval, Text, Whole, brief, choose, one_of

BACKENDS = ("local", "docker", "slurm", "kubernetes", "ssh")
#: What `containers/cpu.Dockerfile` is built as.
DEFAULT_IMAGE = "trainquake-cpu"
_SIZE = re.compile(r"(\d{1,18}\.?\d{0,18})\s*([kmgt]?)i?b?", re.IGNORECASE)


def _words(value: object) -> object:
    # One string is one word, so that a path keeps its spaces.
    return [value] if isinstance(value, str) else value


def _size(value: object) -> object:
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        value = int(float(match[1]) * 1024 ** " kmgt".index(match[2].lower() or " "))
    if isinstance(value, bool) or not isinstance(value, int) or value < 1 << 20:
        raise ValueError(f'{brief(value)} is not a size of 1 MiB or more; write for instance "16G"')
    return value


def _variable_names(env: Any) -> Any:
    for name in env:
        if not name or "=" in name or "\0" in name:
            raise ValueError(f"{brief(name)} cannot be the name of a variable")
    return env


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"{brief(path)} must be an absolute path")
    return path


def _capability(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z]+(_[A-Za-z]+)*", name):
        raise ValueError(f'{brief(name)} is not a capability; write for instance ["IPC_LOCK", "SYS_PTRACE"]')
    return name.upper().removeprefix("CAP_")


def _ids(user: str) -> str:
    if not re.fullmatch(r"[0-9]{1,10}(:[0-9]{1,10})?", user):
        raise ValueError(f'{brief(user)} is not a user\'s number; write for instance "1000" or "1000:100"')
    return user


Name = Annotated[Text, Field(min_length=1)]
Words = Annotated[list[Name], BeforeValidator(_words, json_schema_input_type=str | list[str])]
Size = Annotated[int, BeforeValidator(_size)]
Absolute = Annotated[Text, AfterValidator(_absolute)]
Capabilities = Annotated[list[Annotated[Text, AfterValidator(_capability)]], BeforeValidator(_words)]
Variables = Annotated[dict[str, Text], AfterValidator(_variable_names)]


class Mount(Model):
    source: Annotated[Text, AfterValidator(lambda path: _absolute(os.path.expanduser(path)))]
    target: Absolute | None = None
    read_only: bool = False

    @property
    def at(self) -> str:
        return self.target or self.source

    @property
    def suits_pyxis(self) -> bool:
        return not set(self.source + self.at) & set(",:")


def _mount(value: object) -> object:
    if not isinstance(value, str):
        return value
    parts = value.split(":")
    mode = parts.pop() if parts[1:] and parts[-1] in ("ro", "rw") else "rw"
    if len(parts) > 2:
        raise ValueError(
            f'{brief(value)} is not SOURCE:TARGET:ro; with a colon in a path, write {{ source = "..." }}'
        )
    return Mount(source=parts[0], target=parts[-1] if parts[1:] else None, read_only=mode == "ro")


Mounts = Annotated[list[Annotated[Mount, BeforeValidator(_mount)]], BeforeValidator(_words)]


class BackendConfig(Model):
    """What every backend's table takes."""

    #: For each host of a replica. The default is one for each of its ranks.
    gpus_per_host: Count | None = None
    #: The longest wait for a host, or for free GPUs.
    wait: Interval = 1800.0
    env: Variables = Field(default_factory=dict, repr=False)
    #: Lets anybody who can reach a host connect to the job's servers.
    open_ports: bool = False


class GpuPoolConfig(BackendConfig):
    """A place where trainquake itself divides the GPUs."""

    #: Those of each machine that may be used: how many, or their numbers.
    gpus: list[Annotated[Whole, Field(ge=0)]] | None = None
    #: How many hosts of a run may share one GPU.
    hosts_per_gpu: Annotated[Count, Field(le=64)] = 1

    @field_validator("gpus", mode="before")
    @classmethod
    def _counted(cls, value: object) -> object:
        if isinstance(value, int) and not isinstance(value, bool) and not 1 <= value <= 1024:
            raise ValueError(f"must be from 1 to 1,024, or a list of GPU numbers, not {brief(value)}")
        return list(range(value)) if isinstance(value, int) and not isinstance(value, bool) else value

    @field_validator("gpus")
    @classmethod
    def _each_once(cls, value: list[int] | None) -> list[int] | None:
        if value is not None and (not value or len(set(value)) < len(value)):
            raise ValueError("must name each GPU once")
        return value


class LocalConfig(GpuPoolConfig):
    #: "auto" uses namespaces where the machine allows them.
    namespaces: Annotated[str, one_of(("auto", "on", "off"), "setting")] = "auto"
    warm: bool = True

    @field_validator("namespaces", mode="before")
    @classmethod
    def _switch(cls, value: object) -> object:
        return {True: "on", False: "off"}[value] if isinstance(value, bool) else value


class RemoteConfig(BackendConfig):
    python: Annotated[Words, Field(min_length=1)] | None = None
    #: Where a command runs. The default is the scenario's folder.
    workdir: Absolute | None = None
    #: Variables that the job gets from the controller's environment.
    pass_env: Annotated[Words, AfterValidator(_variable_names)] = Field(default_factory=list)
    interface: Name | None = None
    #: Whether agents have CAP_NET_ADMIN, and may use it.
    network_faults: bool = False


class DockerConfig(RemoteConfig, GpuPoolConfig):
    image: Name = DEFAULT_IMAGE
    mounts: Mounts = Field(default_factory=list)
    devices: Annotated[list[Absolute], BeforeValidator(_words)] = Field(default_factory=list)
    groups: Words = Field(default_factory=list)
    shm_size: Size = 1 << 30
    memory: Size | None = None
    user: Name | None = None
    #: As docker run's --cap-add and --security-opt, for the replicas' containers.
    capabilities: Capabilities = Field(default_factory=list)
    security_options: Words = Field(default_factory=list)
    #: No route from the containers to anywhere else.
    internal: bool = False
    network_faults: bool = True


class SlurmConfig(RemoteConfig, GpuPoolConfig):
    #: "auto" shares the allocation that the controller is in, if it is in one.
    allocation: Annotated[str, one_of(("auto", "own", "shared"), "setting")] = "auto"
    nodes_per_replica: Annotated[Count, Field(le=1024)] = 1
    partition: Name | None = None
    #: The lighthouse needs no GPU, which some partitions insist on.
    lighthouse_partition: Name | None = None
    account: Name | None = None
    qos: Name | None = None
    cpus: Count | None = None
    memory: Size | None = None
    #: Instead of --gpus-per-node, as in "gpu:mi300x:8".
    gres: Name | None = None
    time_limit: Interval | None = None
    flags: Words = Field(default_factory=list)
    container: Annotated[str, one_of(("pyxis", "apptainer", "docker"), "container wrapper")] | None = None
    image: Name | None = None
    mounts: Mounts = Field(default_factory=list)
    container_flags: Words = Field(default_factory=list)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.container and not self.image:
            raise BadInput(f"is missing; {self.container} needs it", "image")
        for key in ("image", "mounts", "container_flags"):
            if getattr(self, key) and not self.container:
                raise BadInput('needs a wrapper: container = "pyxis", "apptainer" or "docker"', key)
        if self.container == "pyxis" and not all(mount.suits_pyxis for mount in self.mounts):
            raise BadInput("Pyxis cannot mount a path that has a comma or a colon", "mounts")
        for flag in self.flags:
            if flag.startswith(("-J", "--job-name")):
                raise BadInput("cannot set the job's name, by which trainquake finds its own jobs", "flags")
            if flag.startswith(("-N", "--nodes")):
                raise BadInput("cannot set the number of nodes; use nodes_per_replica", "flags")
        return self


class KubernetesConfig(RemoteConfig):
    image: Name = DEFAULT_IMAGE
    kubeconfig: Name | None = None
    context: Name | None = None
    namespace: Name | None = None
    pull_policy: str | None = None
    pull_secrets: Words = Field(default_factory=list)
    service_account: Name | None = None
    priority_class: Name | None = None
    #: The default follows the device: amd.com/gpu or nvidia.com/gpu.
    gpu_resource: Name | None = None
    #: What a replica's pod requests. All but cpu are its limits too, unless `limits` has them.
    resources: dict[str, Text] = Field(default_factory=dict)
    limits: dict[str, Text] = Field(default_factory=dict)
    #: By default, the lighthouse asks for a little of whatever CPU, memory and storage the replicas ask for.
    lighthouse_resources: dict[str, Text] = Field(default_factory=dict)
    lighthouse_limits: dict[str, Text] = Field(default_factory=dict)
    #: "UID" or "UID:GID".
    user: Annotated[Text, AfterValidator(_ids)] | None = None
    shm_size: Size = 1 << 30
    #: For the replicas' pods. RDMA needs IPC_LOCK.
    capabilities: Capabilities = Field(default_factory=list)
    node_selector: dict[str, Text] = Field(default_factory=dict)
    labels: dict[str, Text] = Field(default_factory=dict)
    annotations: dict[str, Text] = Field(default_factory=dict)
    #: Paths of the node.
    mounts: Mounts = Field(default_factory=list)
    #: These three are as Kubernetes spells them. The server refuses a field that it does not know.
    tolerations: list[dict[str, Any]] = Field(default_factory=list)
    volumes: list[dict[str, Any]] = Field(default_factory=list)
    volume_mounts: list[dict[str, Any]] = Field(default_factory=list)

    @field_validator("pull_policy")
    @classmethod
    def _policy(cls, value: str | None) -> str | None:
        policies = ("always", "never", "if-not-present")
        return value and choose(value, policies, "pull policy").title().replace("-", "")


class SshConfig(RemoteConfig, GpuPoolConfig):
    machines: Words = Field(default_factory=list)
    #: A variable that lists the machines instead, such as SKYPILOT_NODE_IPS.
    machines_from: Name | None = None
    nodes_per_replica: Annotated[Count, Field(le=1024)] = 1
    user: Name | None = None
    port: Annotated[Count, Field(le=65535)] | None = None
    identity: Name | None = None
    #: Each is given to ssh after -o.
    options: Words = Field(default_factory=list)

    @field_validator("machines")
    @classmethod
    def _each_named_once(cls, machines: list[str]) -> list[str]:
        for machine in machines:
            if machine.startswith("-") or re.search(r"[\s,]", machine):
                raise ValueError(f'{brief(machine)} is not a machine; write ["node1", "me@node2"]')
            if machines.count(machine) > 1:
                raise ValueError(f"has {brief(machine)} twice; a machine takes several replicas by itself")
        return machines
