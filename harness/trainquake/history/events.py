"""Every kind of event in `history.jsonl`. Fields may be added, with defaults, but never changed."""

from __future__ import annotations

import re
from typing import Literal, get_args

import msgspec

from trainquake.host.protocol import Component, Mechanism, MissCode

#: Of a run folder's files, but for the history.
FORMAT = 1
#: `migration.py` says how the earlier ones differ.
HISTORY_FORMAT = 4


def _tag(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "-", name).lower()


class Event(msgspec.Struct, tag_field="type", tag=_tag, kw_only=True, omit_defaults=True, gc=False):
    #: Seconds since the run began, on the controller's clock.
    t: float


LearningRates = tuple[float | None, ...]


class State(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Digests of what a rank holds."""

    parameters: str
    optimizer: str
    #: None for one that is NaN or infinite.
    learning_rates: LearningRates = ()


class Part(msgspec.Struct, frozen=True):
    """Tensors or values of one object of the trainer's, which have one digest between them."""

    #: The object's name in the trainer, such as `ema`.
    owner: str
    #: "parameters" that an optimizer holds, "other parameters", a norm layer's "statistics", "buffers",
    #: "non-persistent buffers", a "copy" of the weights in a list or dict, "optimizer", "outer optimizer",
    #: "learning rate", "scheduler", "gradient scaler" or "random state".
    kind: str
    #: For buffers, the name that they have in their modules.
    group: str
    #: The name of each, as in the owner's state dict.
    items: tuple[str, ...]
    changed_by_forward: bool = False
    #: How many of them have bits that cannot be read.
    unreadable: int = 0


class Held(msgspec.Struct, omit_defaults=True):
    """All that a rank holds, item by item."""

    layout: int
    #: Eight hex digits for each.
    items: str
    #: For each, whether the state dict in question has it (=), has another value for it (~) or lacks it (-).
    found: str = ""
    #: The keys of that dict under which there is more than the probe can see of the trainer.
    unmatched: list[str] = []
    #: Those with a tensor whose bits the rank holds nowhere.
    absent: list[str] = []
    #: The value of each variable that is in no part, as `host/protocol` describes it.
    variables: dict[str, str] = {}
    #: The names of those that the state dict has, and of what was too large or too deep to read.
    found_variables: list[str] = []
    left_out: list[str] = []


class Shard(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one rank holds of one tensor. `host/probe/tensors/sums.py` describes the sums."""

    #: As in `Part`, or a variable's name and `VARIABLE_KIND`.
    owner: str
    kind: str
    name: str
    elements: int = 0
    offset: int = 0
    in_place: int | None = None
    #: In place of the sums, for a scalar.
    number: str | None = None


class Frame(msgspec.Struct, frozen=True):
    file: str
    line: int
    function: str
    code: str = ""


class RecordedCollective(msgspec.Struct, frozen=True):
    """An entry of torch's flight recorder."""

    name: str
    #: Its place among its process group's collectives.
    number: int
    sizes: tuple[tuple[int, ...], ...]
    finished: bool
    #: Both in seconds.
    age: float
    timeout: float


# From the controller


class RunStarted(Event):
    format: int
    version: str
    started: str


class HostReady(Event):
    name: str
    address: str
    isolated: bool
    clock_offset: float
    versions: dict[str, str]
    component: Component | None = None
    #: The name that it gives itself.
    machine: str = ""
    gpus: list[str] = []
    #: Whether it has an RDMA device.
    rdma: bool = False
    #: Whether network faults reach the job's queue pairs there.
    rdma_watched: bool = False


class HostWanted(Event):
    """The backend has been asked for the hosts of a replica or a service."""

    component: Component


class HostPending(Event):
    """Why they are not there yet."""

    component: Component
    reason: str


class HostGranted(Event):
    component: Component


class Reattached(Event):
    """A channel dropped, and came back with nothing lost."""

    component: Component
    host: str
    since: float


class Noticed(Event):
    """Monarch reported that an attempt has failed."""

    component: Component
    attempt: int
    report: str
    #: False for a duplicate, or a report that came after the restart.
    acted: bool


class Escalated(Event):
    """Monarch gave up a replica's hosts."""

    component: Component
    reason: str


class ClockStarted(Event):
    """All replicas have committed a step together: timed faults count from here."""


class FaultDue(Event):
    occurrence: int


class FaultFired(Event):
    """The start of an injection: one occurrence on one victim."""

    injection: int
    occurrence: int
    component: Component
    attempt: int
    rank: int | None
    step: int


class RestartedWhenFinished(Event):
    """The job has exited with status 0 after that step, and is started once more."""

    step: int


class StacksWanted(Event):
    """The job stands still, or these replicas alone do."""

    number: int
    left_behind: list[int] = []


class ServiceFound(Event):
    """A service that the job's own launcher has started, with the settings that it was given."""

    component: Component
    settings: dict[str, float]


class Warned(Event):
    text: str


class Gap(Event):
    """Evidence is missing, so nothing in this run can pass."""

    reason: str
    #: Lines are garbled or gone. Nothing can fail either: the job may have done what they said.
    damage: bool = False


EndReason = Literal[
    "completed", "job-ended", "job-died", "start-failed", "stalled", "timeout", "interrupted", "error"
]


class Ending(Event):
    """The job is over. Processes that end from here on are no longer evidence."""

    reason: EndReason
    detail: str = ""
    #: The end of the log that best explains it.
    tail: list[str] = []
    #: For a caller to act on: "start-timeout", "saved-outside", "other-server", "older-file",
    #: "no-torchft", "own-launcher", "host-lacks:KIND" or "refused:KIND".
    code: str = ""


class RunEnded(Event):
    #: How many events came before this one.
    events: int
    #: What the job has created outside its folder, but for caches.
    created: list[str] = []
    #: Each older file that it has changed, with the path of its private copy. Empty for one that it deleted.
    copies: dict[str, str] = {}


# From agents


class ProcessEvent(Event):
    component: Component
    attempt: int
    #: None for a process that is a whole replica, or a service.
    rank: int | None


class Spawned(ProcessEvent):
    pid: int
    warm: bool
    log: str


class Listening(ProcessEvent):
    """A service accepts connections."""


class Exited(ProcessEvent):
    #: Negative for a signal.
    code: int
    #: Whether the orchestrator or the run's end stopped it.
    requested: bool
    tail: list[str] = []
    #: False if the status went to another parent. `code` is then 0 after an orderly exit, and otherwise 1.
    known: bool = True


class FilesLeft(ProcessEvent):
    """A command has exited with status 0. `host/storage/results.py` describes the digests."""

    files: dict[str, str]


class SignalSent(Event):
    """The first signal of a `terminate`, on one host. Its grace period counts from here."""

    injection: int
    #: Whether some rank that is to get it catches or ignores it.
    is_handled: bool


class FaultLanded(Event):
    injection: int
    proof: str
    mechanism: Mechanism | None = None


class FaultEnded(Event):
    injection: int
    proof: str


class FaultMissed(Event):
    injection: int
    reason: str
    code: MissCode = "failed"


# From probes


class RankEvent(Event):
    replica: int
    attempt: int
    rank: int


class Joined(RankEvent):
    """The rank has joined the job."""

    #: The name of this attempt of its replica, as `StepStarted` has it.
    replica_id: str
    ranks: int
    group: str
    collective_timeout: float | None = None
    #: Of a job that is one group: its number in that, their count, and whether DDP spans them all.
    global_rank: int | None = None
    world: int = 0
    ddp: bool = False
    #: What an experiment calls this start.
    start_name: str = ""
    #: Of torchft's Manager.
    quorum_timeout: float | None = None
    manager_timeout: float | None = None


class Ready(RankEvent):
    """The rank is about to start its first step."""

    sync: str
    device: str
    step: int
    #: Of DiLoCo.
    fragments: int = 0
    #: How many of the tensors that it trains DiLoCo or LocalSGD has not been given.
    never_synced: int = 0
    #: The stages of a pipeline that it holds.
    stages: tuple[int, ...] = ()
    gpu: str = ""
    #: Those of SIGTERM and SIGUSR1 that it catches or ignores.
    handles: tuple[str, ...] = ()
    #: Of its Python and packages, and of ROCm and RCCL, or CUDA and NCCL, as loaded.
    versions: dict[str, str] = {}


class Layout(RankEvent):
    """The parts of a rank's state, which later events refer to by this id."""

    id: int
    parts: tuple[Part, ...]


class WaitingForPeers(RankEvent):
    """Asked for once a replica has finished."""

    step: int
    seconds: float


class StepStarted(RankEvent):
    """The rank knows with which replicas it will make a step."""

    #: It changes whenever that group is formed anew.
    group_id: int
    #: The steps that this rank has committed, and the most that any member has.
    step: int
    max_step: int
    #: Their replica ids. None means the same as in this rank's last step.
    members: list[str] | None = None
    #: Set if this rank is behind, and has to take the state of that member.
    peer: str | None = None


class Sent(RankEvent):
    """The rank has sent its state to a peer."""

    state: State | None
    #: As its contribution will have them, if it lives to make one.
    samples: tuple[int, ...] = ()
    batch_ends: tuple[int, ...] = ()
    held: Held | None = None
    #: How long the job's `state_dict` took.
    seconds: float | None = None


class Received(RankEvent):
    """A peer's state has arrived, that long after the rank asked for it."""

    seconds: float
    #: Of its tensors.
    bytes: int


class Healed(RankEvent):
    """The rank has loaded the state of a peer."""

    state: State | None
    #: The keys of the state dicts that it was given.
    parts: list[str] = []
    held: Held | None = None
    #: How long the job's `load_state_dict` took.
    seconds: float | None = None


class Saved(RankEvent):
    """The rank has written some of its state, with that many steps committed."""

    step: int
    #: Its name, with N for each number. Empty if it was written to memory.
    file: str
    seconds: float
    held: Held
    #: Whether the job's count of steps is in it.
    has_step: bool = False
    #: The writing goes on after this event.
    in_background: bool = False
    path: str = ""
    #: By the first two keys of each leaf: a digest of its tensors, and one of the rest, or its one number.
    tensors: dict[str, str] = {}
    numbers: dict[str, str] = {}


class SaveFinished(RankEvent):
    """A save has ended that went on in the background."""

    step: int
    failed: bool


class FileOperation(RankEvent):
    """Under the checkpoint folder, or on the bucket. It is about to be made, unless it has an `error`."""

    #: The steps that the job had committed when its save began. -1 while the rank is starting.
    step: int
    #: Its place in that rank's save or load, from 1.
    number: int
    #: In a load, "open" or "read". "corrupt" is a fault's. Any other is of a save.
    kind: str
    #: From the checkpoint folder.
    path: str
    to: str = ""
    global_rank: int = 0
    #: In the user's code.
    line: str = ""
    background: bool = False
    error: str = ""
    #: For the bucket, the name of the request, such as PutObject. `path` is then the key.
    request: str = ""


class Began(RankEvent):
    """The rank has started at step 0, and is about to train."""

    step: int
    held: Held


class Resumed(RankEvent):
    """The rank has started beyond step 0, and is about to train."""

    step: int
    held: Held


class Holding(RankEvent):
    """What the rank holds at some other moment than a commit, a save, a load or a heal."""

    #: The first three come at an aborted step's vote, and as the next round begins and votes. In an
    #: experiment, the next two come as the trainer's loop comes round, and as it is about to train. "exit"
    #: stands in for a last digest that was sampled out. "after a save" is where a resume would report.
    moment: Literal["abort", "next round", "next vote", "loop top", "step", "exit", "after a save"]
    #: For the last four, the steps that it has committed.
    step: int = 0
    held: Held | None = None
    state: State | None = None


class Shards(RankEvent):
    """In a job that changes its number of ranks: after that step's update, and as the next step begins."""

    step: int
    shards: list[Shard]


class SignalsHandled(RankEvent):
    """As in `Ready`, of a rank that has installed a handler since then."""

    handles: tuple[str, ...]


class NoiseLines(RankEvent):
    """Lines that have begun to draw random numbers in training, and whether each drew at the start too."""

    lines: dict[str, bool]
    #: Those that have begun to draw only a few numbers in each step.
    choices: tuple[str, ...] = ()


class Poisoned(RankEvent):
    """The variables that an experiment has given a NaN, and that still have it."""

    names: tuple[str, ...]


class DiskRead(RankEvent):
    """The rank loaded a checkpoint from a file."""

    parts: list[str]
    path: str = ""


class CheckpointWritten(RankEvent):
    step: int
    seconds: float


class LossEvent(RankEvent, kw_only=True):
    loss: float | None = None
    finite: bool = True
    inferred: bool = False


class Contribution(LossEvent):
    """The rank entered the round's first allreduce. Its gradient `counts` unless it was zeroed."""

    counts: bool
    samples: tuple[int, ...] = ()
    #: Under DiLoCo and LocalSGD, where in `samples` each inner update's batch ends.
    batch_ends: tuple[int, ...] = ()


class StepEnded(LossEvent):
    """The step was committed, or else aborted."""

    committed: bool
    step: int
    #: What the sum of the gradients was divided by.
    participants: int
    #: The inner optimizer's steps in this round, before its end: 0 under DDP.
    updates: int = 0
    learning_rates: LearningRates = ()
    #: Where no sample ids are recorded, a digest of each batch that a model was called with.
    batches: tuple[int, ...] = ()
    #: With those, the id of each sample in each form in which it was seen.
    views: dict[str, tuple[int, ...]] | None = None


class Gradients(RankEvent):
    """A committed round's gradient at each of its stages: the norm of a sample of it, and projections."""

    sketches: dict[str, tuple[float, ...]]
    #: The coarsest relative rounding of their types, if that is coarser than float32's.
    rounding: float = 0.0
    #: Over how many ranks FSDP shards them.
    shards: int = 1
    #: As in `Digest`.
    step: int | None = None


class Digest(RankEvent):
    """The state after a commit's update. None if the rank has no optimizer to read it from."""

    state: State | None
    #: Given if it was finished in the background, and so may come after the next round has begun.
    step: int | None = None
    #: `job.digest_every` left it out.
    sampled_out: bool = False
    #: For exact-replay: see `host/replay/sketch.py`.
    sketch: dict[str, list[float]] | None = None
    layout: int | None = None
    #: Eight hex digits for each part; and if the controller has asked, for each of their items.
    parts: str = ""
    items: str = ""
    #: At some commits, as in `Held`.
    variables: dict[str, str] | None = None
    #: The first weight that is NaN or infinite.
    not_finite: str = ""
    #: The probe was still free to leave digests out.
    sampling: bool = False


class HeldOut(LossEvent):
    pass


class Metrics(RankEvent):
    """What the trainer has recorded in its latest step. NaN and infinity are given as text."""

    values: dict[str, float | str]


class StrayUpdate(RankEvent):
    """An optimizer stepped after an aborted DDP step."""


class OptimizerTouched(RankEvent):
    """An optimizer's state was written or replaced since its last update, and is about to be used."""

    step: int
    state: State | None
    #: It has none left for some weight.
    emptied: bool


class Inputs(RankEvent):
    fingerprint: str


class Crashed(RankEvent):
    error: str
    traceback: str


class Stacks(RankEvent):
    """The answer to that `StacksWanted`. Each stack begins with its innermost frame."""

    number: int
    state: Literal["running", "holds-gil", "stopped", "silent"]
    #: Of the thread that trains, and of the others.
    frames: tuple[Frame, ...] = ()
    others: tuple[tuple[Frame, ...], ...] = ()
    collectives: tuple[RecordedCollective, ...] = ()


class RankEnded(RankEvent):
    #: Whether its interpreter shut down without an exception.
    clean: bool


AnyEvent = (
    RunStarted
    | HostReady
    | HostWanted
    | HostPending
    | HostGranted
    | Reattached
    | Noticed
    | Escalated
    | DiskRead
    | CheckpointWritten
    | ClockStarted
    | FaultDue
    | FaultFired
    | Warned
    | Gap
    | Ending
    | RunEnded
    | Spawned
    | Listening
    | Exited
    | FaultLanded
    | FaultEnded
    | FaultMissed
    | Joined
    | Ready
    | Layout
    | WaitingForPeers
    | Saved
    | SaveFinished
    | FileOperation
    | Began
    | Resumed
    | StepStarted
    | Sent
    | Healed
    | Contribution
    | StepEnded
    | Digest
    | HeldOut
    | Metrics
    | StrayUpdate
    | OptimizerTouched
    | Inputs
    | Crashed
    | RankEnded
    | Received
    | ServiceFound
    | Stacks
    | StacksWanted
    | FilesLeft
    | Holding
    | SignalsHandled
    | NoiseLines
    | Poisoned
    | Gradients
    | RestartedWhenFinished
    | SignalSent
    | Shards
)
#: Converting to the union would work out its tags anew for each event.
BY_TAG: dict[str, type[Event]] = {kind.__struct_config__.tag: kind for kind in get_args(AnyEvent)}
