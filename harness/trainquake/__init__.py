"""Breaks a fault-tolerant training job on purpose, and says whether it survived correctly."""

import importlib
from typing import TYPE_CHECKING

from trainquake.host import __version__ as __version__

if TYPE_CHECKING:
    from trainquake._api import *  # noqa: F403
else:
    from trainquake.host.startup import package as _package

    # Every pytest run imports this package, and so may a trainer, so its names load on first use.
    def __getattr__(name: str) -> object:
        if (found := _package.on_hosts(name)) is not None:
            return found
        if name[0].isupper() or name in (*_package.CONTROLLER_FUNCTIONS, "__all__"):
            api = importlib.import_module("trainquake._api")
            if hasattr(api, name):
                return getattr(api, name)
        raise AttributeError(f"module 'trainquake' has no attribute {name!r}")
