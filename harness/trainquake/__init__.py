"""Breaks a fault-tolerant training job on purpose, and says whether it survived correctly."""

from __future__ import annotations

import importlib

__version__ = "0.1.0"

# Every rank and every pytest run imports this package, so its names load on first use.
_HOMES = {
    "errors": "BadInput TrainquakeError Unsupported",
    "probe": "record",
    "runner.run": "run",
    "runner.outcome": "Run open_run",
    "scenario.loading": "load_profile load_scenario",
    "scenario.models": "Expect Job Profile Scenario Timeouts",
    "scenario.faults": (
        "CollectiveAbort CollectiveDelay CollectiveError CollectiveHang Exit Freeze GilHold Kill Oom"
        " RaiseException Segfault Slow Terminate"
    ),
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> object:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'trainquake' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"trainquake.{_HOME_OF[name]}"), name)
    return value
