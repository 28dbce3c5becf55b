"""Becomes `trainquake/__init__.py` on each host: the public API that trainers and plug-ins import there."""

import importlib

from trainquake.host import __version__ as __version__

_MODULES = {
    "record": "probe",
    "Replayable": "replay",
    **dict.fromkeys(("check", "fault", "Inconclusive", "Injection", "NotApplicable", "Seconds"), "plugins"),
}
CONTROLLER_FUNCTIONS = ("run", "open_run", "load_profile", "load_scenario")


def on_hosts(name: str) -> object | None:
    """That public name, if it is one that works on hosts."""
    if name not in _MODULES:
        return None
    found: object = getattr(importlib.import_module(f"trainquake.host.{_MODULES[name]}"), name)
    return found


def __getattr__(name: str) -> object:
    if name[0].isupper() or name in CONTROLLER_FUNCTIONS or name in _MODULES:
        # A plug-in's file may import the others for its checks, or use them in annotations.
        return on_hosts(name) or _stand_in(name)
    raise AttributeError(f"module 'trainquake' has no attribute {name!r}")


def _stand_in(name: str) -> type:
    def refuse(*_: object, **__: object) -> None:
        raise RuntimeError(f"trainquake.{name} works only on the controller, and this is one of the hosts")

    return type(name, (Exception,), {"__init__": refuse})
