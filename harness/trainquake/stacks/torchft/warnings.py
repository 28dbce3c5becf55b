"""What the hosts and ranks turned out to be, where that bears on how far the verdict goes."""

from __future__ import annotations

import re
from collections.abc import Iterator

from trainquake.history.records import Records
from trainquake.scenario.faults.network import NetworkFault
from trainquake.scenario.timeouts import TORCHFTS
from trainquake.scenario.validation import join_warning
from trainquake.words import listed

#: torchft aborts a collective that has timed out only from this version of RCCL or NCCL on.
ABORTS_FROM = (2, 25)


def set_up_warnings(records: Records) -> Iterator[str]:
    plan = records.plan
    settings = records.service_settings
    for name, value in settings.items():
        planned = plan.min_replicas if name == "min_replicas" else plan.timeout(name)
        if abs(value - planned) > 0.001 and planned != TORCHFTS.get(name, 1):
            key = name if name == "min_replicas" else f"timeouts.{name}"
            yield f"job.{key} is {planned:g}, but the launcher's lighthouse has {value:g}; make them equal"
    join = settings.get("join", plan.timeout("join"))
    # Only the run shows the timeout in a user's own code.
    for timeout in dict.fromkeys(rank.joined.collective_timeout for rank in records.ranks):
        if timeout and timeout >= join:
            yield join_warning(join, timeout)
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
    turned_off = (plan.profile.backend_config.env | plan.job.env).get("NCCL_IB_DISABLE") == "1"
    may_use_rdma = plan.profile.device != "cpu" and (over_rccl or not records.ranks) and not turned_off
    if kinds and may_use_rdma and any(host.rdma and not host.rdma_watched for host in records.hosts):
        yield (
            f"the hosts have RDMA, which carries collectives around {listed(kinds)}: only TCP is hit."
            ' To hit both, set NCCL_IB_DISABLE = "1" in job.env'
        )
