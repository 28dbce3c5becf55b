"""What works on this machine, and how to get the rest."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from trainquake.backends import abilities, backend_named
from trainquake.backends.interposer import network_interposer, why_not_built
from trainquake.errors import BadInput
from trainquake.host.protocol import INTERPOSED_KINDS
from trainquake.host.system import scratch
from trainquake.scenario.backend_configs import BACKENDS
from trainquake.scenario.faults import KINDS
from trainquake.scenario.models import Profile, Scenario
from trainquake.scenario.plan import make_plan
from trainquake.stacks.torchft.warnings import ABORTS_FROM
from trainquake.words import counted, listed

#: The releases that the suites pass with, and the nightly build of torchft that they pass with.
TESTED = {
    "torch": ("2.13",),
    "torchft": ("0.2", "2026.10.26"),
    "torchmonarch": ("0.7",),
    "torchtitan": ("0.3",),
}
#: Only "broken" means that runs will fail.
Status = Literal["ok", "warning", "missing", "broken"]

# In a process of its own: the controller never imports torch, and a broken stack may crash.
_LOOK = """
import json, sys
import torch, torchft
from trainquake.host.system.machine import versions
from trainquake.host.adapters.torchft.names import unknown_names
print(json.dumps({
    "torch": torch.__version__, "torchft": versions(sys.path).get("torchft", "of unknown version"),
    "unknown": unknown_names(),
    "gpus": torch.cuda.device_count(), "device": "rocm" if torch.version.hip else "cuda",
    "rccl": list(torch.cuda.nccl.version()[:3]) if torch.cuda.is_available() else None,
}))
"""


class Line(NamedTuple):
    section: str
    status: Status
    what: str
    advice: str = ""


def examine() -> Iterator[Line]:
    yield from _stack()
    profile = Profile(device=abilities.gpu_here() or "cpu")
    if reason := abilities.no_namespaces(profile):
        yield Line("Backends", "warning", "local, as plain processes on this machine's network", reason)
    else:
        yield Line("Backends", "ok", "local, with a network namespace for each host")
    yield from (_backend(name) for name in BACKENDS if name not in ("local", "ssh"))
    yield Line(
        "Backends",
        *(
            ("ok", "ssh, given a profile")
            if shutil.which("ssh")
            else ("missing", "ssh", "there is no ssh here")
        ),
    )
    by_obstacle = defaultdict(list)
    for kind in KINDS:
        by_obstacle[abilities.lacks(kind, profile)].append(kind)
    for obstacle, kinds in by_obstacle.items():
        names = ", ".join(kind for kind in kinds if kind != "mix")
        yield Line("Faults", "missing" if obstacle else "ok", names, obstacle and f"each {obstacle}")
    interposed = [kind for kind in INTERPOSED_KINDS if abilities.no_kernel_mechanism(kind, profile)]
    if by_the_kernel := [kind for kind in INTERPOSED_KINDS if kind not in interposed]:
        yield Line("Faults", "ok", f"by the kernel: {listed(by_the_kernel)}")
    if interposed and not why_not_built(network_interposer):
        yield Line("Faults", "ok", f"by the interposer, with no privileges: {listed(interposed)}")
    if left := list(scratch.abandoned()):
        yield Line(
            "Leftovers", "warning", f"{counted(len(left), 'folder')} of dead runs", "run: trainquake cleanup"
        )


def version_line(section: str, name: str, version: str) -> Line:
    if name not in TESTED or any(f"{version}.".startswith(f"{each}.") for each in TESTED[name]):
        return Line(section, "ok", f"{name} {version}")
    return Line(section, "warning", f"{name} {version}", f"trainquake is tested with {listed(TESTED[name])}")


def _backend(name: str) -> Line:
    """Whether `--backend NAME` would run, with no profile."""
    try:
        backend_named(name).preflight(make_plan(Scenario(), Profile(backend=name)))
    except BadInput as error:
        return Line("Backends", "missing", name, str(error))
    return Line("Backends", "ok", name)


def _stack() -> Iterator[Line]:
    yield Line("Stack", "ok", "Python {}.{}.{}".format(*sys.version_info))
    look = subprocess.run([sys.executable, "-P", "-c", _LOOK], capture_output=True, text=True)
    if look.returncode != 0:
        error = (look.stderr.strip().splitlines() or [f"exit status {look.returncode}"])[-1]
        fix = "'opentelemetry-sdk<1.46'" if "opentelemetry" in look.stderr else "torch 'torchft>=0.2,<0.3'"
        yield Line("Stack", "broken", f"torch and torchft cannot be imported: {error}", f"pip install {fix}")
        return
    seen = json.loads(look.stdout.splitlines()[-1])
    yield from (version_line("Stack", name, seen[name]) for name in ("torch", "torchft"))
    if seen["unknown"]:
        what = f"the probe needs {', '.join(seen['unknown'])}"
        yield Line("Stack", "broken", what, f"pip install 'torchft=={TESTED['torchft'][0]}.*'")
    if seen["rccl"] is None:
        advice = "this machine has one, so install torch's build for it" if abilities.gpu_here() else ""
        yield Line(
            "Stack", "warning" if advice else "ok", "no GPU that torch can use: jobs run on CPU", advice
        )
        return
    library = f"{'RCCL' if seen['device'] == 'rocm' else 'NCCL'} {'.'.join(map(str, seen['rccl']))}"
    advice = (
        "" if tuple(seen["rccl"]) >= ABORTS_FROM else "torchft cannot abort a hung collective before 2.25"
    )
    yield Line("Stack", "warning" if advice else "ok", f"{counted(seen['gpus'], 'GPU')}, {library}", advice)
