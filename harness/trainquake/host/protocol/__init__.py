"""What the controller, the agents and the probes say to each other, and the names that they share."""

from __future__ import annotations

import time
import zlib
from collections.abc import Mapping
from typing import Any, Literal

#: A part of the job that has hosts of its own: a replica, by its number, or a service, by its name.
Component = int | str
#: An event, or some of its fields. The controller converts it to its class in `history/events.py`.
Fields = dict[str, Any]

#: The events that a rank sends at every step.
StepEventType = Literal["step-started", "contribution", "step-ended", "gradients", "digest", "metrics"]
EventType = (
    StepEventType
    | Literal["spawned", "listening", "exited", "rank-ended", "gap", "warned"]
    | Literal["signal-sent", "fault-landed", "fault-ended", "fault-missed"]
    | Literal["joined", "ready", "layout", "inputs", "waiting-for-peers", "crashed"]
    | Literal["sent", "healed", "saved", "began", "resumed", "disk-read", "checkpoint-written"]
    | Literal["held-out", "stray-update", "file-operation", "save-finished", "received", "stacks"]
    | Literal["optimizer-touched", "signals-handled"]
    | Literal["holding", "noise-lines", "poisoned", "files-left", "shards"]
)
#: Why a fault did not land. After "gone" it is aimed again. "no-traffic" is a network fault that met none.
MissCode = Literal["gone", "no-traffic", "failed"]

#: What a network fault may need of a host: rules on packets, or else control of its interface.
PACKET_NEEDS = ("filter", "queue")
NETWORK_NEEDS = (*PACKET_NEEDS, "link")
#: The kinds that the network interposer can apply, where the kernel may not.
INTERPOSED_KINDS = ("partition", "latency", "connection-reset")
#: What applied a network fault. The last is for a reset where neither of the others can be had.
Mechanism = Literal["kernel", "interposer", "probe"]
#: The name that `startup/python_path.c` has on a host, once it is built.
PATH_LIBRARY = "python-path.so"
#: The log of a job's own launcher, and the variable that names the socket at which its processes report.
LAUNCHER_LOG, LAUNCHER_VARIABLE = "launcher.log", "TRAINQUAKE_LAUNCHER"
#: Set in a process that only imports libraries, and whose children run the job.
WARM_PARENT = "TRAINQUAKE_IS_WARM_PARENT"
#: The agent sets these to a free port.
PORT_VARIABLES = ("MASTER_PORT", "PET_MASTER_PORT", "TRAINQUAKE_PORT")
#: A variable's value is a number as Python writes it, or else a digest after one of these: for several
#: numbers, for tensors or arrays, and for tensors that have the size of the model's weights.
NUMBERS, DATA, WEIGHTS = "numbers:", "data:", "weights:"
#: In place of a part's kind, for a variable's tensors.
VARIABLE_KIND = "variable"
#: The sizes of the states of torch's generators and of NumPy's, which are noise and no result.
RANDOM_STATE_BYTES = (2496, 5056)
#: The forms in which a sample can be recognised, the earliest first.
INDICES, LOADED, TARGETS, INPUTS = VIEWS = "indices", "loaded", "targets", "inputs"
#: The stages of a round's gradient: as its backward passes made it, as it entered the allreduce and came
#: back, as the parameters had it at the vote, and as the optimizer took it.
MADE, SENT, RECEIVED, REDUCED, APPLIED = "made", "sent", "received", "reduced", "applied"
#: What an optimizer had taken already, and the parameters still held as the round's backward passes began.
STALE = "stale"

#: What a scheduler warns a job with, before it kills it.
WARNING_SIGNALS = ("SIGTERM", "SIGUSR1")
#: The codes of a refusal by `trainquake resume`, and of a job that turns to another S3 server.
SAVED_OUTSIDE, OTHER_SERVER = "saved-outside", "other-server"
#: The variable that has the address of the run's S3 server, and the header in which a probe says who asks.
BUCKET_ENDPOINT, REQUESTER_HEADER = "TRAINQUAKE_BUCKET_ENDPOINT", "X-Trainquake-Requester"
LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"


def event(type: EventType, **fields: Any) -> Fields:
    """An event that happens now, unless `t` is among the fields."""
    return {"type": type, "t": time.monotonic(), **fields}


def is_service(component: Component) -> bool:
    return isinstance(component, str)


def combined(digests: str) -> str:
    """One digest of eight hex digits for a run of them."""
    return f"{zlib.crc32(digests.encode()):08x}"


def variable_marks(env: Mapping[str, str]) -> dict[str, str]:
    """A checksum of each variable, by which a probe tells what was changed on the way from its agent."""
    return {name: f"{zlib.crc32(ascii((name, value)).encode()):x}" for name, value in env.items()}


def part_name(owner: str, kind: str, group: str) -> str:
    """What an experiment calls a part of the state. No variable has such a name."""
    return f"{owner} ({group} {kind})" if group else f"{owner} ({kind})"
