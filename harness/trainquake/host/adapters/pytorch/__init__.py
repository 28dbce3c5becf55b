"""The host's side of a plain PyTorch job: the probe's hooks into torch itself."""

from collections.abc import Iterator
from dataclasses import replace

from trainquake.host.protocol.restarts import POLICIES
from trainquake.host.protocol.terms import JobKeys, Terms


def _wrong_keys(job: JobKeys) -> Iterator[tuple[str, str]]:
    if job.get("command") is None:
        yield "command", 'is missing; write for instance ["torchrun", "train.py"]'
    if "replicas" in job and job["replicas"] != (job.get("nodes") or 1):
        yield "replicas", "is torchft's; use job.nodes"
    if job.get("orchestrator") == "monarch":
        yield "orchestrator", 'cannot be Monarch; use "restart" or "own"'
    if job.get("orchestrator") in ("own", "none"):
        changes = {key: job.get(key) for key in ("restart_args", "restart_when_finished")}
        changes["ranks"] = job.get("ranks", ())[1:]
        for key in filter(changes.get, changes):
            yield key, 'needs trainquake to make the restarts; use job.orchestrator = "restart"'


def _implied_keys(job: JobKeys, defaults: JobKeys) -> JobKeys:
    """Each node is a replica, and so gets a host of its own."""
    implied = {"replicas": job.get("nodes", defaults.get("nodes")) or 1}
    if defaults.get("orchestrator") == "monarch" and "orchestrator" not in job:
        implied["orchestrator"] = "restart"
    return implied


TERMS = Terms(
    adapter=f"{__name__}.hooks",
    services=(),
    roles=(),
    roles_behind=(),
    before_step="before-forward",
    before_reduce="before-update",
    before_commit="before-update",
    after_commit="after-update",
    recovery_phases=(),
    continuity_check="lost-work",
    replica="node",
    sole_replica="the job",
    stretches="starts",
    targets=("rank", "node"),
    target_examples=("rank:1", "node:0"),
    # The job reads its data, and perhaps compiles, before its first step.
    start_timeout=300.0,
    membership_timeouts=(),
    hosts_per_replica=1,
    wrong_keys=_wrong_keys,
    implied_keys=_implied_keys,
    # A job that fails on its checkpoint would do so again.
    restart_policies={
        name: replace(policy, restarts_whole_job=True, spreads_crashes=True, retries_failed_starts=False)
        for name, policy in POLICIES.items()
    },
    breakdowns=("job-died", "stalled"),
    joins_when_training=True,
)
