"""What the hosts and ranks turned out to be, where that bears on how far the verdict goes."""

from __future__ import annotations

import re
from collections.abc import Iterator

from trainquake.history.records import Records
from trainquake.scenario.faults.network import NetworkFault
from trainquake.words import listed, seconds

#: torchft aborts a collective that has timed out only from this version of RCCL or NCCL on.
ABORTS_FROM = (2, 25)


def cautions(records: Records) -> Iterator[str]:
    plan = records.plan
    # Gloo has its own timeouts, and uses TCP.
    over_rccl = [rank for rank in records.ranks if "Gloo" not in rank.joined.group]
    loaded = {each for rank in over_rccl if rank.ready for each in rank.ready.versions.items()}
    for name, version in sorted(loaded):
        if name in ("rccl", "nccl") and tuple(map(int, re.findall(r"\d+", version))) < ABORTS_FROM:
            yield (
                f"{name.upper()} {version} is older than 2.25, so torchft cannot abort a collective that has"
                " timed out: survivors may hang when a peer is lost"
            )
    kinds = sorted({fault.kind for _, fault in plan.kinds() if isinstance(fault, NetworkFault)})
    turned_off = (plan.profile.place.env | plan.job.env).get("NCCL_IB_DISABLE") == "1"
    may_use_rdma = plan.profile.device != "cpu" and (over_rccl or not records.ranks) and not turned_off
    if kinds and may_use_rdma and any(host.rdma for host in records.hosts):
        yield (
            f"the hosts have RDMA, which carries collectives around {listed(kinds)}: only TCP is hit."
            ' To hit both, set NCCL_IB_DISABLE = "1" in job.env'
        )
    for drop in records.reattached[:5]:
        yield f"the channel to {drop.host} was down for {seconds(drop.t - drop.since)}; no event was lost"
