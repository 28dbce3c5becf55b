"""Every message between the controller, the agents, the probes and the processes that agents start."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from trainquake.host.protocol import Component

#: The key that holds a message's class on the wire. No variable can have this name.
TAG = "="
CLASSES: dict[str, type[Message]] = {}


class Message:
    def __init_subclass__(cls) -> None:
        CLASSES[cls.__name__] = cls


# Between the controller and an agent


@dataclass
class AgentSettings(Message):
    """The first line that a host gets. `size` bytes of code follow it."""

    size: int
    #: Seconds of silence after which the agent cleans up and ends.
    lease: float
    #: The agent finds out whichever of these two is empty.
    address: str
    interface: str
    isolated: bool
    network_faults: bool
    #: The name of the agent's own log, if one is wanted.
    log: str
    #: The name, the id and the groups of the user whose files a container is to write.
    owner: tuple[str, int, list[int]] | None


@dataclass
class Hello(Message):
    machine: str
    address: str
    interface: str
    port: int
    versions: dict[str, str]
    gpus: list[str]
    rdma: bool
    #: The needs of faults that this host cannot meet, each with the reason.
    lacks: dict[str, str]
    #: All its addresses, on IP and on RDMA.
    aliases: list[str]
    #: The agent's own.
    folder: str


@dataclass
class HostUnusable(Message):
    reason: str


@dataclass
class Ping(Message):
    sent: float
    #: The number of the last message that the sender has.
    received: int


@dataclass
class Pong(Message):
    sent: float
    received: int
    clock: float


@dataclass
class Close(Message):
    """Undo every fault. An agent then ends every process, and exits."""


@dataclass
class Goodbye(Message):
    """The last message of an agent or a rank that ends in good order."""


@dataclass
class Signalled(Message):
    """Somebody else has told the agent to end."""

    t: float
    signal: str


@dataclass
class LogText(Message):
    name: str
    text: str


@dataclass
class ListFolder(Message):
    """`FolderListed` follows."""

    path: str


@dataclass
class FolderListed(Message):
    #: None if the host cannot read it.
    names: list[str] | None


@dataclass
class InstallInterposer(Message):
    """Preload this library, given in hex, into every process that is started from now on."""

    library: str = field(repr=False)


@dataclass
class KeepPythonPath(Message):
    """Preload this library too, given in hex, if the host can load it."""

    library: str = field(repr=False)


@dataclass(kw_only=True)
class GuardFiles(Message):
    """Keep what is started with `Spawn.is_guarded` from changing any file that the run did not create."""

    #: In hex. Empty if it could not be built.
    library: str = field(repr=False)
    run_dir: str
    checkpoint_folder: str
    #: Whether a job that changes an older file in `checkpoint_folder` is stopped, and gets no private copy.
    needs_real_checkpoints: bool
    #: Whether a file may be the run's although this host has no record of it.
    has_other_machines: bool
    #: When the run began, on the host's monotonic clock. The agent puts it on the wall clock.
    began: float
    #: The folders of the guard's records and of the private copies, if they are not to be the agent's own.
    state: str = ""
    private: str = ""
    #: What the job is not to find, with all that is in it. A path may begin with `~`.
    hidden: list[str] = field(default_factory=list)
    #: One more socket to listen at, for the processes of a batch job.
    batch_address: str = ""
    #: Set by the agent, if the library is for this host's processor.
    has_library: bool = False


@dataclass
class DiscardNewFiles(Message):
    """Once the job has ended, remove what it has created outside its folder."""

    keeps_caches: bool


@dataclass
class WroteOutside(Message):
    """What the job has done outside its folder, but for caches."""

    created: list[str]
    #: Each older file that it has changed, with the path of its private copy. Empty for one that it deleted.
    copies: dict[str, str]


@dataclass(kw_only=True)
class WatchStorage(Message):
    """Follow the file operations under this folder, of every process that is started from now on."""

    folder: str
    #: The interposer, in hex.
    library: str = field(repr=False)
    #: Whether other hosts write there too.
    is_shared: bool
    #: Whether to keep a copy of all that is synced, which a power loss needs.
    follows_syncs: bool
    #: Whether the job also has a bucket, whose requests are operations too.
    has_a_bucket: bool = False
    #: Whether an operation that is stopped or recorded waits until the other ranks have made theirs.
    waits_for_other_ranks: bool = True
    #: Where to put a snapshot of the folder before that rank's operations: before each one of the saves at
    #: `recorded_saves`, and before the first of those at `recorded_starts`.
    snapshots: str = ""
    recorded_rank: int = 0
    recorded_saves: list[int] = field(default_factory=list)
    recorded_starts: list[int] = field(default_factory=list)
    #: The step and the number of each of those operations that is to get no snapshot.
    not_recorded: list[list[int]] = field(default_factory=list)


@dataclass
class BucketRequest(Message):
    """An HTTP request of the job's, for the run's S3 server. `BucketReply` follows."""

    token: int
    method: str
    target: str
    headers: list[list[str]] = field(repr=False)
    #: In base 64.
    body: str = field(repr=False)


@dataclass
class BucketReply(Message):
    token: int
    status: int
    headers: list[list[str]] = field(repr=False)
    body: str = field(repr=False)


@dataclass(kw_only=True)
class WatchNetwork(Message):
    """Preload the network interposer into every process that is started from now on."""

    #: In hex.
    library: str = field(repr=False)
    #: The kinds of fault that act through it, and not through the kernel.
    kinds: list[str]
    #: Whether to follow queue pairs.
    rdma: bool
    #: The folders of the agents that have the same address.
    neighbours: list[str]


@dataclass
class GuardPorts(Message):
    """Preload these, given in hex by their names, to keep strangers from the job's servers."""

    libraries: dict[str, str] = field(repr=False)


@dataclass
class PortsGuarded(Message):
    #: Those that its job connects from. There are none if it has a network of its own.
    ports: list[int] = field(repr=False)


@dataclass
class Admit(Message):
    """The job's servers are to admit that host. `Admitted` follows."""

    host: int
    address: str
    aliases: list[str]
    ports: list[int] = field(repr=False)


@dataclass
class Admitted(Message):
    host: int


@dataclass
class Expel(Message):
    """That host is no longer the run's."""

    host: int


@dataclass
class HostsJoined(Message):
    """The names and addresses of more of the run's hosts."""

    names: list[str]


@dataclass
class InstallPlugin(Message):
    """A user's file that defines these kinds of fault."""

    name: str
    source: str = field(repr=False)
    #: Each with where it is applied: "host" or "rank".
    kinds: dict[str, str]


@dataclass(kw_only=True)
class Spawn(Message):
    component: Component
    attempt: int = 0
    #: None for a process that is a whole replica, or a service.
    rank: int | None = None
    argv: list[str] = field(repr=False)
    #: Whether `argv` begins with a module of Python's, and not with a program.
    is_module: bool = True
    env: dict[str, str] = field(repr=False)
    #: None is the agent's own folder.
    cwd: str | None = None
    log: str
    #: The socket of a pre-imported parent to fork it from.
    warm: str | None = None
    #: A port that it will listen on, which the agent waits for.
    listens: int | None = None
    #: The port for `PORT_VARIABLES`: this one, or a new one, or else the same as last time.
    port: int | None = None
    new_port: bool = False
    #: Set for one of the orchestrator's own processes, which is no part of the job.
    daemon: str = ""
    #: False for a launcher, which chooses its own.
    gets_a_port: bool = True
    #: Whether it is a user's command, or starts one.
    is_guarded: bool = False
    #: The folder whose files are reported if it exits with status 0.
    results: str = ""


@dataclass
class NextPort(Message):
    """The hosts of one replica must agree on a port, so the controller is told a free one ahead."""

    port: int


@dataclass
class StopAttempt(Message):
    attempt: int


@dataclass
class ServiceAddress(Message):
    name: str
    address: str
    port: int
    #: Whether it is on the far side of the fault.
    is_cut: bool


@dataclass
class FarSide(Message):
    """Whom a network fault separates its victim from."""

    replicas: list[str]
    services: list[ServiceAddress]
    #: All the addresses of those replicas' hosts, and of the other replicas'.
    aliases: list[str] = field(default_factory=list)
    spared: list[str] = field(default_factory=list)
    #: The folders of its agents that have the same address as this host.
    folders: list[str] = field(default_factory=list)

    @property
    def addresses(self) -> list[str]:
        return self.replicas + [each.address for each in self.services if each.is_cut]


@dataclass(kw_only=True)
class Inject(Message):
    """Apply a fault to one victim. The agent passes it on to the probe if it acts inside a rank."""

    injection: int
    kind: str
    settings: dict[str, Any] = field(repr=False)
    component: Component
    attempt: int
    rank: int | None = None
    in_rank: bool = False
    #: Whether only the ranks are hit, since their launcher has to restart them.
    spares_launcher: bool = False
    phase: str | None = None
    step: int = 0
    #: Of the replicas that this occurrence hits.
    first_victim: Component = 0
    seed: int = 0
    #: When to apply it, on the host's clock.
    due: float = 0.0
    #: Where the job's commands run.
    cwd: str | None = None
    far_side: FarSide
    #: Only one of a victim's hosts sends `SocketRule` to the controller.
    tells_far_side: bool = True


@dataclass(kw_only=True)
class SocketRule(Message):
    """What is to happen to the sockets that cross a fault. The controller passes it on to the far side."""

    injection: int
    #: It replaces the injection's rules that have a lower one.
    serial: int
    #: As the host that applies it sees it.
    far_side: FarSide
    #: Whether no connection can be made, and whether all that arrives here is dropped.
    is_cut: bool = False
    drops: bool = False
    #: Of what is sent from here, in seconds.
    delay: float = 0.0
    jitter: float = 0.0
    is_last: bool = False

    @property
    def acts(self) -> bool:
        return self.is_cut or bool(self.delay)


@dataclass
class RuleStatus(Message):
    """That rule is in force: on one host of the far side, or on all of them if the controller says so."""

    injection: int
    serial: int
    #: Packets dropped or sends delayed, and the seconds that those waited in all.
    hits: int = 0
    waited: float = 0.0
    problem: str = ""


@dataclass
class FaultRefused(Message):
    """It cannot be applied faithfully to this job, which only the run could show."""

    kind: str
    reason: str


@dataclass
class RankIsTaken(Message):
    """Two processes that run at the same time have registered as the same rank."""


@dataclass
class Redirect(Message):
    """A host on the far side of a fault has been replaced."""

    injection: int
    far_side: FarSide


@dataclass
class Applied(Message):
    """The fault is in force, or has missed, so a rank that waits at its phase may go on."""

    injection: int


@dataclass
class TakeStacks(Message):
    """Report every rank's stacks, under this number."""

    number: int


# From the controller to every probe of a replica


class ToProbes(Message):
    pass


@dataclass(kw_only=True)
class Arm(ToProbes):
    """Set a breakpoint, from that step on."""

    occurrence: int
    step: int
    #: With no phase, `moment` is the share of the step after which the rank stops.
    phase: str | None
    moment: float
    rank: int
    role: str | None
    #: If given, every rank that holds this stage of a pipeline stops, whatever `rank` says.
    stage: int | None = None
    #: Whether `rank` counts over the whole job, and not within a replica.
    is_global: bool = False
    #: At a save or a load, the operation to stop before. Without it, `moment` decides.
    file_operation: int | None = None


@dataclass
class Disarm(ToProbes):
    occurrence: int


@dataclass
class Continue(ToProbes):
    """Go on from a breakpoint."""

    token: str


@dataclass
class StartTraining(ToProbes):
    """All replicas are ready for their first step."""


@dataclass
class Itemize(ToProbes):
    """Give a digest of each tensor at the next commits."""


@dataclass
class StopSampling(ToProbes):
    """Give digests at every commit from now on."""


@dataclass
class ReportWaiting(ToProbes):
    """Say how long the rank has been waiting for its peers, if it is."""


@dataclass
class Answer(ToProbes):
    token: str
    number: int


# From a probe to the controller


@dataclass
class Question(Message):
    """The rank waits for the `Answer` with this token."""

    token: str
    attempt: int
    rank: int


@dataclass
class WhichStart(Question):
    """A number that all the ranks of this start of the job get, and no others."""

    #: How often the job's own launcher says that it has restarted its ranks.
    restarts: int = 0


@dataclass
class WhichStep(Question):
    """How many steps had been made of the state that the rank holds, given as a `Held` is."""

    layout: int
    items: str = field(repr=False)


@dataclass
class ReadyToTrain(Message):
    """The rank waits for `StartTraining`."""


@dataclass
class AtBreakpoint(Message):
    """The rank waits for `Continue`."""

    occurrence: int
    step: int
    token: str
    #: Within its replica.
    rank: int


@dataclass
class HeldUp(Message):
    """The job has had to wait for the agent's own work for this much longer."""

    seconds: float


@dataclass
class Weights(Message):
    """All the weights after a commit, in base 64, for `exact-replay`."""

    step: int
    group_id: int
    weights: str = field(repr=False)


@dataclass
class Dump(Message):
    """A rank's copy of its state, in base 64. In a later run the controller sends it to an agent."""

    name: str
    data: str = field(repr=False)


@dataclass
class UnsupportedStack(Message):
    """The rank has met a version of the stack that the probe or the workload cannot work with."""

    reason: str
    #: Set where it has met something else that ends the run.
    code: str = ""


# Between a probe and its agent


@dataclass
class RegisterRank(Message):
    replica: int
    attempt: int
    rank: int


@dataclass
class Welcome(Message):
    """What the controller told the replica's probes before this one was there."""

    earlier: list[ToProbes]


@dataclass
class ProofIfRankDies(Message):
    injection: int
    proof: str


@dataclass
class ResetConnections(Message):
    inodes: list[int]


@dataclass
class SignalAfterStep(Message):
    """The rank is to get that signal once it is past that step, or else after that many seconds."""

    signal: int
    step: int
    patience: float
    #: The pid of a rank that has had it already.
    but_for: int


@dataclass
class StacksGoTo(Message):
    """The rank writes its stacks to this file when it is asked to, or when it gets that signal."""

    path: str
    signal: int
    #: The kernel's id of the thread that is to get the signal, and Python's of the one that trains.
    listener: int
    trainer: int


@dataclass
class DumpStacks(Message):
    number: int


@dataclass
class StacksDumped(Message):
    number: int
    #: The flight recorder's last entries, each with the fields of a `RecordedCollective`.
    collectives: list[dict[str, Any]]


# Between an agent and a subreaper


@dataclass
class Execute(Message):
    argv: list[str]
    env: dict[str, str] = field(repr=False)
    cwd: str


@dataclass
class ProcessStarted(Message):
    pid: int
    subreaper: int


@dataclass
class ExitStatus(Message):
    code: int
    #: False if the process itself says so, and knows only that it is ending in good order.
    known: bool = True


# Between the orchestrator's own processes, their agents and the controller


@dataclass
class RegisterDaemon(Message):
    name: str


@dataclass
class RegisterProcess(Message):
    """A rank or a service that the orchestrator has started. The agent answers with `Welcome`."""

    request: Spawn
    pid: int


class FromDaemon(Message):
    pass


@dataclass
class DaemonReady(FromDaemon):
    name: str
    address: str = ""


@dataclass
class DaemonEnded(FromDaemon):
    name: str
    code: int
    requested: bool
    tail: list[str]


@dataclass
class FailureNoticed(FromDaemon):
    t: float
    component: Component
    attempt: int
    report: str
    #: False for a duplicate, or a report that came after the restart.
    acted: bool


@dataclass
class HostsNeeded(FromDaemon):
    component: Component
    reason: str


@dataclass
class ComponentFinished(FromDaemon):
    component: Component


@dataclass
class Found(FromDaemon):
    """A process of the job's own launcher asks who it is. It waits for `Identity`."""

    token: str
    #: Of a service: its name, and its settings.
    service: str = ""
    settings: dict[str, float] = field(default_factory=dict)
    #: Of a rank: the name of this start of its replica, and the number that the launcher gave that, if any.
    replica_id: str = ""
    number: int | None = None


@dataclass
class Identity(Message):
    token: str
    component: Component
    attempt: int
    #: The socket of the probes, at the agent that it is to register with.
    agent: str


@dataclass
class AwaitLauncher(Message):
    """Answer the launcher's processes on the abstract socket of this name."""

    name: str


class ToManager(Message):
    pass


@dataclass
class RunOnHosts(ToManager):
    component: Component
    workers: list[str]
    requests: list[Spawn]


@dataclass
class GiveUp(ToManager):
    """Do not restart it again."""

    component: Component
