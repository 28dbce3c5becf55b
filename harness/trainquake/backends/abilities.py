"""Which faults the local backend can apply on this machine, and what would allow the others."""

from __future__ import annotations

import os

from trainquake.backends import fabric
from trainquake.backends.interposer import interposer
from trainquake.errors import Unsupported
from trainquake.scenario.faults import Fault
from trainquake.scenario.faults.network import ConnectionReset
from trainquake.scenario.models import Profile

_GPU_DEVICES = {"rocm": "/dev/kfd", "cuda": "/dev/nvidiactl"}
_ALLOW_NAMESPACES = (
    "allow unprivileged user namespaces (sysctl user.max_user_namespaces; on Ubuntu also"
    " kernel.apparmor_restrict_unprivileged_userns=0; in a container, CAP_SYS_ADMIN and CAP_NET_ADMIN)"
)


def gpu_here() -> str | None:
    return next((device for device, path in _GPU_DEVICES.items() if os.path.exists(path)), None)


def no_namespaces(profile: Profile) -> str:
    if profile.local.namespaces == "off":
        return 'the profile has local.namespaces = "off"; remove that'
    return fabric.unavailable() and f"{fabric.unavailable()}; {_ALLOW_NAMESPACES}"


def lacks(need: str, profile: Profile) -> str:
    """Why a fault with this need cannot run, or nothing if it can."""
    if need in ("filter", "queue", "link"):
        if reason := no_namespaces(profile):
            return f"needs a network of its own for each host, but {reason}. connection-reset works without"
        return f"cannot run here: {fabric.lacking()[need]}" if need in fabric.lacking() else ""
    on_a_gpu = 'give a profile with device = "rocm" or "cuda"'
    if need == "gpu" and (profile.device == "cpu" or gpu_here() != profile.device):
        return f"needs a GPU: on a machine that has one, {on_a_gpu}"
    if need == "rccl" and profile.device == "cpu":
        instead = "use collective-abort, collective-error, collective-hang or collective-delay"
        return f"acts inside RCCL or NCCL, and a job on CPU uses Gloo; {instead}, or {on_a_gpu}"
    if need == "rccl":
        try:
            interposer()
        except Unsupported as error:
            return f"cannot run here: {error}"
    return ""


def obstacle(fault: Fault, profile: Profile) -> str:
    # Without namespaces only a rank can reset a connection, and all replicas have one address.
    from_outside = isinstance(fault, ConnectionReset) and (
        fault.target == "lighthouse" or fault.named_replicas or fault.aim.replicas[1:]
    )
    if from_outside and (reason := no_namespaces(profile)):
        return f"of the lighthouse or between groups needs a network of its own for each host, but {reason}"
    return lacks(fault.needs, profile)
