"""Breaks a fault-tolerant training job on purpose, and says whether it survived correctly."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainquake._api import *  # noqa: F403
else:
    # Every rank and every pytest run imports this package, so its names load on first use.
    def __getattr__(name: str) -> object:
        if name in ("record", "Replayable"):
            # Hosts have only these.
            return getattr(
                importlib.import_module(f"trainquake.{'probe' if name == 'record' else 'replay'}"), name
            )
        if name[0].isupper() or name in ("run", "open_run", "load_profile", "load_scenario", "__all__"):
            api = importlib.import_module("trainquake._api")
            if hasattr(api, name):
                return getattr(api, name)
        raise AttributeError(f"module 'trainquake' has no attribute {name!r}")


__version__ = "0.1.0"
