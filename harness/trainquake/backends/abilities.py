"""Which faults the local backend can apply on this machine, and what would allow the others."""

from __future__ import annotations

import os

from trainquake.backends import fabric
from trainquake.backends.interposer import interposer, network_interposer, why_not_built
from trainquake.host.protocol import INTERPOSED_KINDS, NETWORK_NEEDS
from trainquake.host.system import machine
from trainquake.scenario.faults import KINDS, Fault
from trainquake.scenario.faults.network import NetworkFault
from trainquake.scenario.models import Profile
from trainquake.words import listed

_GPU_DEVICES = {"rocm": "/dev/kfd", "cuda": "/dev/nvidiactl"}
_ON_A_GPU = 'give a profile with device = "rocm" or "cuda"'
_ALLOW_NAMESPACES = (
    "allow unprivileged user namespaces (sysctl user.max_user_namespaces; on Ubuntu also"
    " kernel.apparmor_restrict_unprivileged_userns=0; in a container, CAP_SYS_ADMIN and CAP_NET_ADMIN)"
)


def gpu_here() -> str | None:
    return next((device for device, path in _GPU_DEVICES.items() if os.path.exists(path)), None)


def no_namespaces(profile: Profile) -> str:
    if profile.local.namespaces == "off":
        return 'the profile has local.namespaces = "off", or the job has uses_network; remove that'
    return fabric.unavailable() and f"{fabric.unavailable()}; {_ALLOW_NAMESPACES}"


def no_kernel_mechanism(kind: str, profile: Profile) -> str:
    """Why this machine's kernel may not apply that network fault, or nothing."""
    if reason := no_namespaces(profile):
        return f"needs a network of its own for each host, but {reason}"
    need = KINDS[kind].needs
    return f"cannot run here: {fabric.lacking()[need]}" if need in fabric.lacking() else ""


def unless_interposed(kind: str, reason: str) -> str:
    """`reason` rules out the kernel's mechanism. It stands unless the interposer can apply that kind."""
    if not reason or kind not in INTERPOSED_KINDS:
        return reason and f"{reason}. {listed(INTERPOSED_KINDS)} work without"
    problem = why_not_built(network_interposer)
    return problem and f"{reason}. It would work without, but {problem}"


def lacks(kind: str, profile: Profile) -> str:
    """Why that kind of fault cannot run on this machine, or nothing if it can."""
    need = KINDS[kind].needs
    if need in NETWORK_NEEDS:
        return unless_interposed(kind, no_kernel_mechanism(kind, profile))
    if need == "rdma" and not machine.has_rdma():
        return "needs an RDMA device, and this machine has none"
    if need == "gpu" and (profile.device == "cpu" or gpu_here() != profile.device):
        return f"needs a GPU: on a machine that has one, {_ON_A_GPU}"
    return lacks_on_any_backend(need, profile)


def lacks_on_any_backend(need: str, profile: Profile) -> str:
    if need == "rccl" and profile.device == "cpu":
        instead = "use collective-abort, collective-error, collective-hang or collective-delay"
        return f"acts inside RCCL or NCCL, and a job on CPU uses Gloo; {instead}, or {_ON_A_GPU}"
    library = {"rccl": interposer, "rdma": network_interposer}.get(need)
    problem = why_not_built(library) if library else ""
    return problem and f"cannot run here: {problem}"


def obstacle(fault: Fault, profile: Profile) -> str:
    # A rank's probe can reset only its own connections, and cannot tell the other replicas apart.
    from_outside = (
        isinstance(fault, NetworkFault)
        and fault.kind == "connection-reset"
        and (fault.aim.service or fault.named_replicas or fault.aim.replicas[1:])
    )
    if from_outside and (reason := no_kernel_mechanism(fault.kind, profile)):
        return unless_interposed(fault.kind, f"of a service or between groups {reason}")
    return "" if fault.plugin else lacks(fault.kind, profile)
