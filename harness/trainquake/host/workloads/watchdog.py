"""Keeps torch's NCCL watchdog from ending the survivors when torchft's group loses a peer.

torchft times out and aborts that group by itself. The groups inside a replica keep their watchdog.
"""

from __future__ import annotations

import os
from typing import Any

#: torch reads these as it builds a group. Each has its default, and its value for torchft's group.
_VARIABLES = {
    # Mode 2 would also spare the process, but it aborts behind torchft's back, which could commit garbage.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": ("3", "0"),
    # After an error the watchdog sleeps four times this, and the next quorum's group waits for it to end.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": ("15000", "100"),
}


def before_any_group() -> None:
    # An error in any group makes the first group's monitor dump its records, and later end the process.
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
    # Adding a variable later could race with a native thread that is reading the environment.
    for name, (default, _) in _VARIABLES.items():
        os.environ.setdefault(name, os.environ.get(name.removeprefix("TORCH_"), default))


def turn_off_for(group: Any) -> None:
    """torchft builds the group anew for each quorum."""
    method = "configure" if hasattr(group, "configure") else "reconfigure"
    configure = getattr(group, method)

    def without_watchdog(*args: Any, **kwargs: Any) -> Any:
        usual = {name: os.environ[name] for name in _VARIABLES}
        os.environ.update({name: value for name, (_, value) in _VARIABLES.items()})
        try:
            return configure(*args, **kwargs)
        finally:
            os.environ.update(usual)

    setattr(group, method, without_watchdog)
