"""The public API. Import these names from `trainquake`; every other module is private."""

from trainquake.errors import BadInput, TrainquakeError, Unsupported
from trainquake.history.view import History
from trainquake.host.plugins import Inconclusive, Injection, NotApplicable, Seconds, check, fault
from trainquake.host.probe import record
from trainquake.host.replay import Replayable
from trainquake.runs.run import Run, open_run
from trainquake.runs.running import run
from trainquake.scenario.faults import KINDS
from trainquake.scenario.faults.host_loss import HostLoss
from trainquake.scenario.faults.mix import Mix
from trainquake.scenario.loading import load_profile, load_scenario
from trainquake.scenario.models import Expect, Job, Profile, Scenario, Schedule, Timeouts

Bandwidth = KINDS["bandwidth"]
BitFlip = KINDS["bit-flip"]
BucketError = KINDS["bucket-error"]
BucketSlow = KINDS["bucket-slow"]
CollectiveAbort = KINDS["collective-abort"]
CollectiveDelay = KINDS["collective-delay"]
CollectiveError = KINDS["collective-error"]
CollectiveHang = KINDS["collective-hang"]
Command = KINDS["command"]
ConnectionReset = KINDS["connection-reset"]
CorruptCheckpoint = KINDS["corrupt-checkpoint"]
DiskError = KINDS["disk-error"]
DiskFull = KINDS["disk-full"]
DiskSlow = KINDS["disk-slow"]
Exit = KINDS["exit"]
Freeze = KINDS["freeze"]
GilHold = KINDS["gil-hold"]
GpuError = KINDS["gpu-error"]
GpuHang = KINDS["gpu-hang"]
Kill = KINDS["kill"]
Latency = KINDS["latency"]
LinkDown = KINDS["link-down"]
Oom = KINDS["oom"]
PacketLoss = KINDS["packet-loss"]
Partition = KINDS["partition"]
PowerLoss = KINDS["power-loss"]
RaiseException = KINDS["exception"]
RcclAsyncError = KINDS["rccl-async-error"]
RcclDelay = KINDS["rccl-delay"]
RcclError = KINDS["rccl-error"]
RcclHang = KINDS["rccl-hang"]
RdmaError = KINDS["rdma-error"]
Segfault = KINDS["segfault"]
Slow = KINDS["slow"]
Terminate = KINDS["terminate"]

__all__ = [
    "BadInput",
    "Bandwidth",
    "BitFlip",
    "BucketError",
    "BucketSlow",
    "CollectiveAbort",
    "CollectiveDelay",
    "CollectiveError",
    "CollectiveHang",
    "Command",
    "ConnectionReset",
    "CorruptCheckpoint",
    "DiskError",
    "DiskFull",
    "DiskSlow",
    "Exit",
    "Expect",
    "Freeze",
    "GilHold",
    "GpuError",
    "GpuHang",
    "History",
    "HostLoss",
    "Inconclusive",
    "Injection",
    "Job",
    "Kill",
    "Latency",
    "LinkDown",
    "Mix",
    "NotApplicable",
    "Oom",
    "PacketLoss",
    "Partition",
    "PowerLoss",
    "Profile",
    "RaiseException",
    "RcclAsyncError",
    "RcclDelay",
    "RcclError",
    "RcclHang",
    "RdmaError",
    "Replayable",
    "Run",
    "Scenario",
    "Schedule",
    "Seconds",
    "Segfault",
    "Slow",
    "Terminate",
    "Timeouts",
    "TrainquakeError",
    "Unsupported",
    "check",
    "fault",
    "load_profile",
    "load_scenario",
    "open_run",
    "record",
    "run",
]
