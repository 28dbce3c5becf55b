"""The public API. Import these names from `trainquake`; every other module is private."""

from trainquake.errors import BadInput, TrainquakeError, Unsupported
from trainquake.probe import record
from trainquake.runner.outcome import Run, open_run
from trainquake.runner.run import run
from trainquake.scenario.faults import (
    CollectiveAbort,
    CollectiveDelay,
    CollectiveError,
    CollectiveHang,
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
from trainquake.scenario.models import Expect, Job, Profile, Scenario, Timeouts

__all__ = [
    "BadInput",
    "CollectiveAbort",
    "CollectiveDelay",
    "CollectiveError",
    "CollectiveHang",
    "Exit",
    "Expect",
    "Freeze",
    "GilHold",
    "Job",
    "Kill",
    "Oom",
    "Profile",
    "RaiseException",
    "Run",
    "Scenario",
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
