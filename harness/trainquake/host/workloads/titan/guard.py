"""Ends the run at once if the installed TorchTitan is one that this workload cannot set up."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

from trainquake.host import probe
from trainquake.host.system.machine import versions
from trainquake.host.workloads.titan.release import UnknownFlags

_UNDERSTOOD = ("0.3.", "0.4.")
_INSTALL = "pip install 'torchtitan>=0.3,<0.5' on the hosts"


@contextlib.contextmanager
def refusing_other_versions() -> Iterator[None]:
    """It keeps no list of names: whatever the set-up imports, reads or passes is covered."""
    try:
        yield
    except UnknownFlags as error:
        probe.refuse(str(error))
        raise
    except (ImportError, AttributeError, TypeError) as error:
        version = versions(sys.path).get("torchtitan")
        raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
        if isinstance(error, ModuleNotFoundError) and error.name == "torchtitan":
            probe.refuse(f"TorchTitan is not installed for {sys.executable}; {_INSTALL}")
        elif os.path.dirname(raised_in) == os.path.dirname(__file__) or not _is_understood(version):
            probe.refuse(
                f"the titan workload does not understand TorchTitan {version or 'of unknown version'}:"
                f" {error}; {_INSTALL}, or run your trainer as job.command"
            )
        raise


def _is_understood(version: str | None) -> bool:
    return (version or "").startswith(_UNDERSTOOD)
