"""Replaying the observed contributors and batches in one process gives the cluster's weights."""

from __future__ import annotations

from trainquake.history.timeline import Timeline
from trainquake.host.plugins import check
from trainquake.host.replay import TOLERANCE
from trainquake.judge.anomaly import Anomaly
from trainquake.judge.finding import Finding, failure, finding
from trainquake.scenario.plan import Plan
from trainquake.scenario.workloads import WORKLOADS
from trainquake.words import counted, replicas

ONLY_DDP = "under checkpoint-restart only DDP is replayed"
_PARTS = {
    "parameters": "parameters",
    "exp_avg": "first moments",
    "exp_avg_sq": "second moments",
    "momentum_buffer": "momentum",
}


def why_not_replayed(plan: Plan) -> str:
    workload = WORKLOADS.get(plan.job.workload or "")
    if "exact-replay" in plan.expect.skip:
        return "left out by expect.skip"
    if not (plan.expect.replay or (workload and workload.replayable)):
        return "the job has no replay; see expect.replay"
    if plan.profile.device != "cpu":
        return "a replay runs on the controller's CPU, which rounds otherwise than a GPU"
    if plan.job.restart_policy.restarts_whole_job and plan.job.sync not in ("ddp", None):
        return ONLY_DDP
    return ""


@check("exact-replay", order=9, diagnosis_order=6)
def exact_replay(run: Timeline) -> Finding:
    replay = run.replay
    if replay is None:
        if any(each.digest and each.digest.sketch for commit in run.surviving for each in commit.rounds):
            return finding("inconclusive", "no replay was run")
        return finding(
            "skipped", why_not_replayed(run.plan) or "the run recorded nothing to compare a replay with"
        )
    if replay.unfit:
        return finding("skipped", replay.unfit)
    commits = {commit.step: commit for commit in run.surviving}
    for step, (part, gap) in sorted(replay.gaps.items()):
        if gap > TOLERANCE:
            commit, name = commits[step], _PARTS.get(part, f"optimizer's {part}")
            size = "by more than their size" if gap >= 1 else f"by {gap:.1e} of their size"
            senders = {
                each.rank.replica for each in commit.rounds if each.contribution and each.contribution.counts
            }
            before = max((gap for earlier, (_, gap) in replay.gaps.items() if earlier < step), default=0)
            evidence = [
                f"the replay averaged over {replicas(senders)}; the job divided by {commit.participants}",
                f"the widest gap before that was {before:.1e}, of {TOLERANCE:.0e} allowed",
            ]
            return failure(
                run, [Anomaly("replay", commit.t, step, part=name, facts={"size": size})], evidence, gap=gap
            )
    if replay.problem or not replay.gaps:
        return finding("inconclusive", replay.problem or "no step could be compared")
    widest = max(gap for _, gap in replay.gaps.values())
    summary = f"{counted(len(replay.gaps), 'step')} replayed in one process, to within {widest:.1e}"
    passed = finding(
        "pass", summary, [f"all weights were compared at {counted(len(replay.anchors), 'step')}"], gap=widest
    )
    passed.compared["updates"] = "by a replay"
    return passed
