"""Every kind of event in `history.jsonl`. Fields may be added, with defaults, but never changed."""

from __future__ import annotations

import re
from typing import Literal

import msgspec

#: Of a run folder's files, but for the history.
FORMAT = 1
#: A history of format 1 has no layouts, saves, resumes or batches.
HISTORY_FORMAT = 2


def _tag(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "-", name).lower()


class Event(msgspec.Struct, tag_field="type", tag=_tag, kw_only=True, omit_defaults=True, gc=False):
    #: Seconds since the run began, on the controller's clock.
    t: float


Rates = tuple[float | None, ...]


class State(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Digests of what a rank holds."""

    parameters: str
    optimizer: str
    #: None for one that is NaN or infinite.
    rates: Rates = ()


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
    replica: int | None = None
    #: The name that it gives itself.
    machine: str = ""
    gpus: list[str] = []
    #: Whether it has an RDMA device.
    rdma: bool = False


class HostWanted(Event):
    """The backend has been asked for a replica's hosts."""

    replica: int


class HostPending(Event):
    """Why they are not there yet."""

    replica: int
    reason: str


class HostGranted(Event):
    replica: int


class Reattached(Event):
    """A channel dropped, and came back with nothing lost."""

    replica: int
    host: str
    since: float


class Noticed(Event):
    """Monarch reported that an incarnation has failed."""

    replica: int
    incarnation: int
    report: str
    #: False for a duplicate, or a report that came after the restart.
    acted: bool


class Escalated(Event):
    """Monarch gave up a replica's hosts."""

    replica: int
    reason: str


class ClockStarted(Event):
    """All replicas have committed a step together: timed faults count from here."""


class FaultDue(Event):
    occurrence: int


class FaultFired(Event):
    """The start of a hit: one occurrence on one victim."""

    hit: int
    occurrence: int
    replica: int
    incarnation: int
    rank: int | None
    step: int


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


class RunEnded(Event):
    #: How many events came before this one.
    events: int


# From agents


class ProcessEvent(Event):
    replica: int
    incarnation: int
    #: None for a process that is a whole replica, or the lighthouse.
    rank: int | None


class Spawned(ProcessEvent):
    pid: int
    warm: bool
    log: str


class Listening(ProcessEvent):
    """The lighthouse accepts connections."""


class Exited(ProcessEvent):
    #: Negative for a signal.
    code: int
    #: Whether the orchestrator or the run's end stopped it.
    requested: bool
    tail: list[str] = []
    #: False if the status went to Monarch alone. `code` is then 1.
    known: bool = True


class FaultLanded(Event):
    hit: int
    proof: str


class FaultEnded(Event):
    hit: int
    proof: str


class FaultMissed(Event):
    hit: int
    reason: str
    #: The victim was not there, so the occurrence is aimed again.
    gone: bool


# From probes


class RankEvent(Event):
    replica: int
    incarnation: int
    rank: int


class Joined(RankEvent):
    """The rank built a Manager."""

    replica_id: str
    ranks: int
    group: str
    collective_timeout: float | None = None


class Ready(RankEvent):
    """The rank is about to ask for its first quorum."""

    sync: str
    device: str
    step: int
    #: Of DiLoCo.
    fragments: int = 0
    gpu: str = ""
    #: Of its Python and packages, and of ROCm and RCCL, or CUDA and NCCL, as loaded.
    versions: dict[str, str] = {}


class Layout(RankEvent):
    """The parts of a rank's state, which later events refer to by this id."""

    id: int
    parts: tuple[Part, ...]


class AwaitingQuorum(RankEvent):
    """Asked for once a replica has finished."""

    step: int
    seconds: float


class Quorum(RankEvent):
    quorum_id: int
    #: The steps that this rank has committed, and the most that any member has.
    step: int
    max_step: int
    #: torchft's replica ids. None means the same as in this rank's last quorum.
    members: list[str] | None = None
    #: Set if this rank has to heal.
    donor: str | None = None


class Sent(RankEvent):
    state: State | None
    #: As its contribution will have them, if it lives to make one.
    samples: tuple[int, ...] = ()
    batch_ends: tuple[int, ...] = ()
    held: Held | None = None


class Healed(RankEvent):
    state: State | None
    #: The keys of the state dicts that it was given.
    parts: list[str] = []
    held: Held | None = None
    #: The random generators that loading left as they were.
    kept: list[str] = []


class Saved(RankEvent):
    """The rank has written some of its state, with that many steps committed."""

    step: int
    #: Its name, with N for each number. Empty if it was written to memory.
    file: str
    seconds: float
    held: Held
    #: Whether torchft's step is in it.
    has_step: bool = False
    #: The writing goes on after this event.
    in_background: bool = False


class Resumed(RankEvent):
    """The rank has started beyond step 0, and is about to train."""

    step: int
    held: Held
    #: Digests of the states that torch's generator was set to since the load.
    restored: list[str] = []


class DiskRead(RankEvent):
    """The rank loaded a checkpoint from a file."""

    parts: list[str]


class CheckpointWritten(RankEvent):
    step: int
    seconds: float


class LossEvent(RankEvent, kw_only=True):
    loss: float | None = None
    finite: bool = True
    inferred: bool = False


class Contribution(LossEvent):
    """The rank entered the round's first allreduce. Its gradient `counts` unless torchft zeroed it."""

    counts: bool
    samples: tuple[int, ...] = ()
    #: Under DiLoCo and LocalSGD, where in `samples` each inner update's batch ends.
    batch_ends: tuple[int, ...] = ()


class Vote(LossEvent):
    committed: bool
    step: int
    #: What torchft divided by.
    participants: int
    #: The inner optimizer's steps in this round, before the vote: 0 under DDP.
    updates: int = 0
    rates: Rates = ()
    #: Where no sample ids are recorded, a digest of each batch that a model was called with.
    batches: tuple[int, ...] = ()
    #: Whether a random generator was drawn from on the way to one of those calls.
    drawn: bool = False


class Digest(RankEvent):
    """The state after a commit's update. None if the rank has no optimizer to read it from."""

    state: State | None
    #: Given if it was finished in the background, and so may come after the next round has begun.
    step: int | None = None
    #: `job.digest_every` left it out.
    sampled_out: bool = False
    #: For exact-replay: see `probe/sketch.py`.
    sketch: dict[str, list[float]] | None = None
    layout: int | None = None
    #: Eight hex digits for each part; and if the controller has asked, for each of their items.
    parts: str = ""
    items: str = ""
    #: The first weight that is NaN or infinite.
    not_finite: str = ""


class HeldOut(LossEvent):
    pass


class StrayUpdate(RankEvent):
    """An optimizer stepped after a refused DDP commit."""


class Inputs(RankEvent):
    fingerprint: str


class Crashed(RankEvent):
    error: str
    traceback: str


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
    | AwaitingQuorum
    | Saved
    | Resumed
    | Quorum
    | Sent
    | Healed
    | Contribution
    | Vote
    | Digest
    | HeldOut
    | StrayUpdate
    | Inputs
    | Crashed
    | RankEnded
)
