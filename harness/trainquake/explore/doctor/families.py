"""One cheap fault for each thing that a cluster has to allow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from trainquake.scenario.faults import KINDS, Fault
from trainquake.scenario.models import Profile


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    fault: Fault
    #: What to change if it does not land.
    advice: str

    @property
    def title(self) -> str:
        return f"{self.name} ({self.fault.kind})"

    def is_claimed(self, profile: Profile) -> bool:
        """Whether the profile says that it works. The suites would skip it without a word of alarm."""
        if self.fault.needs in ("gpu", "rccl"):
            return profile.device != "cpu"
        if self.fault.needs == "rdma":
            return False
        return bool(getattr(profile.backend_config, "network_faults", profile.local.namespaces == "on"))


def _family(name: str, kind: str, advice: str, **keys: Any) -> Family:
    return Family(
        name, KINDS[kind](**{"target": "random", "at_step": 1, "when": "after-recovery", **keys}), advice
    )


_NETWORK = "give the hosts CAP_NET_ADMIN and the kernel's {}, or set network_faults = false in the profile"
_BRIEFLY = {"duration": 0.5, "phase": "before-quorum"}

FAMILIES = (
    _family("process faults", "kill", "let the agent signal its own children", phase="before-allreduce"),
    _family("collective faults", "collective-delay", "train through torchft's Manager.allreduce", **_BRIEFLY),
    _family("network cuts", "partition", _NETWORK.format("nf_tables"), **_BRIEFLY),
    _family("network delays", "latency", _NETWORK.format("nfnetlink_queue and nft_queue"), **_BRIEFLY),
    _family(
        "RCCL faults",
        "rccl-delay",
        "leave LD_PRELOAD alone, and use a torch that links RCCL or NCCL as a shared library",
        **_BRIEFLY,
    ),
    _family("GPU faults", "gpu-hang", "put the model on the GPU", **_BRIEFLY),
    _family("lost hosts", "host-loss", "leave the backend room for one more host", phase="after-commit"),
)
#: Tried by itself, and only if the hosts turn out to have RDMA.
RDMA = _family(
    "RDMA faults",
    "rdma-error",
    "if the job is meant to use RDMA, see what NCCL_DEBUG=INFO says of its network",
    phase="before-quorum",
)
