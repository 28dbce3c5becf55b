"""The host's side of torchft: the probe's hooks into it, and its lighthouse."""

from collections.abc import Iterator
from dataclasses import replace

from trainquake.host.protocol.restarts import POLICIES
from trainquake.host.protocol.terms import JobKeys, Phase, Terms

LIGHTHOUSE = "lighthouse"
DONOR, HEALER, STORE_HOST = "donor", "healer", "store-host"

RECONFIGURE = Phase("reconfigure")
SENDING = Phase("sending-to-peer", role=DONOR)
RECEIVING = Phase("receiving-from-peer", role=HEALER)


def _wrong_keys(job: JobKeys) -> Iterator[tuple[str, str]]:
    for key in ("nodes", "ranks", "restart_args", "restart_when_finished"):
        if job.get(key):
            yield key, 'is for job.stack = "pytorch"'
    if job.get("orchestrator") == "own" and not job.get("command"):
        yield "orchestrator", '"own" needs a command, which restarts what dies'


TERMS = Terms(
    adapter=f"{__name__}.hooks",
    services=(LIGHTHOUSE,),
    roles=(DONOR, HEALER, STORE_HOST),
    roles_behind=(HEALER,),
    before_step="before-quorum",
    before_reduce="before-allreduce",
    before_commit="before-commit",
    after_commit="after-commit",
    recovery_phases=(RECONFIGURE, SENDING, RECEIVING),
    continuity_check="quorum-continuity",
    replica="replica",
    sole_replica="replica 0",
    stretches="quorums",
    targets=(LIGHTHOUSE, DONOR, HEALER, STORE_HOST),
    target_examples=("replica:0", "replica:0/rank:1"),
    start_timeout=60.0,
    membership_timeouts=("heartbeat", "join", "collective", "quorum"),
    hosts_per_replica=None,
    wrong_keys=_wrong_keys,
    implied_keys=lambda job, defaults: {},
    restart_policies=POLICIES | {"own": replace(POLICIES["own"], is_launcher=True)},
    breakdowns=("job-died",),
    joins_when_training=False,
)
