"""Makes a job that sets no seed repeatable, while each rank and each restart still gets other numbers.

Only the module-level generators are seeded. Seeding `os.urandom` or `random.Random` would repeat UUIDs,
temporary names and keys.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import sys
from typing import Any

from trainquake.host.probe import imports
from trainquake.host.protocol.settings import SETTINGS

_start = "0.0"


def start_name() -> str:
    """The same in every run of a plan: the attempt, and how often the job has restarted itself in that."""
    return _start


def seed_for(*purpose: object) -> int:
    """It depends on the plan's seed and on the rank."""
    return _hashed(SETTINGS.seed, _who(), purpose)


def noise_seed_for(*purpose: object) -> int:
    """The same in every process, since a loader's worker has another name after a resume."""
    return _hashed(SETTINGS.seed, "noise", purpose)


def _hashed(*values: object) -> int:
    return int.from_bytes(hashlib.sha256(ascii(values).encode()).digest()[:4], "big")


def pin() -> None:
    """Call it before the job's own code runs, so that the job's own seeds come later and win."""
    global _start
    attempt = os.environ["TRAINQUAKE_ATTEMPT"].partition("/")[2]
    _start = f"{attempt}.{_count_start(attempt) if SETTINGS.restarts_itself else 0}"
    seeded: dict[str, Any] = {}

    def seed_python() -> None:
        generator = sys.modules["random"]
        # A child of multiprocessing learns who it is only after this module has been imported.
        if seeded.get("random") in (None, generator.getstate()):
            generator.seed(seed_for(_start, "random"))
            seeded["random"] = generator.getstate()

    imports.after("random", seed_python)
    imports.after("torch", seed_python)
    imports.after("numpy.random", lambda: sys.modules["numpy.random"].seed(seed_for(_start, "numpy")))
    imports.after("torch", _pin_torch)


def seed_torch(number: int) -> int:
    torch = sys.modules["torch"]
    torch.default_generator.manual_seed(number)
    torch.cuda.manual_seed_all(number)
    return number


def _pin_torch() -> None:
    torch, calls = sys.modules["torch"], itertools.count()

    def seed() -> int:
        return seed_torch(seed_for(_start, "torch", next(calls)))

    seed()
    vars(torch)["seed"] = torch.random.seed = seed


def _who() -> tuple[object, ...]:
    processes = sys.modules.get("multiprocessing.process")
    name = processes.current_process().name if processes else "MainProcess"
    return name, *map(os.environ.get, ("REPLICA_GROUP_ID", "RANK", "LOCAL_RANK"))


def _count_start(attempt: str) -> int:
    """How many processes have run this script as this rank. Each leaves a mark in its agent's folder."""
    script = next((os.path.basename(word) for word in sys.orig_argv[1:] if word[:1] != "-"), "")
    mark = os.path.join(os.path.dirname(os.environ["TRAINQUAKE_AGENT"]), f"start.{seed_for(attempt, script)}")
    for count in itertools.count():
        try:
            os.mkdir(f"{mark}.{count}")
        except FileExistsError:
            continue
        except OSError:
            # A launcher's rank may be on a machine that has no agent yet.
            break
        return count
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
