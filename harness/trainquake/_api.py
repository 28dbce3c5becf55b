"""The public API. Import these names from `trainquake`; every other module is private."""

from trainquake.errors import BadInput, TrainquakeError, Unsupported
from trainquake.probe import record
from trainquake.replay import Replayable
from trainquake.runner.outcome import Run, open_run
from trainquake.runner.run import run
from trainquake.scenario.faults.collective import (
    CollectiveAbort,
    CollectiveDelay,
    CollectiveError,
    CollectiveHang,
    RcclAsyncError,
    RcclDelay,
    RcclError,
    RcclHang,
)
from trainquake.scenario.faults.hardware import BitFlip, GpuError, GpuHang, HostLoss
from trainquake.scenario.faults.mix import Mix
from trainquake.scenario.faults.network import (
    Bandwidth,
    ConnectionReset,
    Latency,
    LinkDown,
    PacketLoss,
    Partition,
)
from trainquake.scenario.faults.process import (
    Exit,
    Freeze,
    GilHold,
    Kill,
    Oom,
    RaiseException,
    Segfault,
    Slow,
    Terminate,
)
from trainquake.scenario.loading import load_profile, load_scenario
from trainquake.scenario.models import Expect, Job, Profile, Scenario, Schedule, Timeouts

__all__ = [
    "BadInput",
    "Bandwidth",
    "BitFlip",
    "CollectiveAbort",
    "CollectiveDelay",
    "CollectiveError",
    "CollectiveHang",
    "ConnectionReset",
    "Exit",
    "Expect",
    "Freeze",
    "GilHold",
    "GpuError",
    "GpuHang",
    "HostLoss",
    "Job",
    "Kill",
    "Latency",
    "LinkDown",
    "Mix",
    "Oom",
    "PacketLoss",
    "Partition",
    "Profile",
    "RaiseException",
    "RcclAsyncError",
    "RcclDelay",
    "RcclError",
    "RcclHang",
    "Replayable",
    "Run",
    "Scenario",
    "Schedule",
    "Segfault",
    "Slow",
    "Terminate",
    "Timeouts",
    "TrainquakeError",
    "Unsupported",
    "load_profile",
    "load_scenario",
    "open_run",
    "record",
    "run",
]
