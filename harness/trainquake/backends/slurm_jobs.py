"""What a SLURM job holds, as `scontrol show job --details` tells it."""

from __future__ import annotations

import re

from trainquake.backends.slurm_commands import ask

_NODES = re.compile(r"^ +Nodes=(\S+) CPU_IDs=\S+ Mem=\d+ GRES=(\S*)", re.MULTILINE)
#: As in gpu:2(IDX:0-1), gpu:mi300x:8(IDX:0-7) and gpu(CNT:2).
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:,]+)??(?::|\(CNT:)(\d+)[()]")
_SHARING = re.compile(r"^ +OverSubscribe=(\w+)(?: Exclusive=(\w+))?", re.MULTILINE)


def gpus_by_node(job: str) -> dict[str, int]:
    """Those that it was given, whether it asked for them or for whole nodes."""
    return {
        node: sum(map(int, _GPUS.findall(resources)))
        for nodes, resources in _NODES.findall(_details(job))
        for node in ask("scontrol", "show", "hostnames", nodes).split()
    }


def has_whole_nodes(job: str) -> bool:
    if not (found := _SHARING.search(_details(job))):
        return False
    oversubscribe, exclusive = found.groups()
    # SLURM 26.05 added the second field. Since then, the first is "NO" for ordinary jobs too.
    return exclusive in ("NODE", "TOPO") if exclusive else oversubscribe == "NO"


def schedules_gpus_of(node: str) -> bool:
    return bool(re.search(r"^ +Gres=(\S+,)?gpu\b", ask("scontrol", "show", "node", node), re.MULTILINE))


def _details(job: str) -> str:
    return ask("scontrol", "--details", "show", "job", job)
