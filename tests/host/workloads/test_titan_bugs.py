"""Each of `titan`'s planted bugs is caught with its cause, under FSDP, beside the healthy job."""

import pytest

import trainquake
from support import verdicts
from trainquake import CollectiveError, Expect, Job, Kill, Scenario
from trainquake.host.workloads.titan.planted_bugs import BUGS
from trainquake.scenario.workloads.titan import PLANTED_BUGS

NOT_LOADED = ".* differs from the donor's: it was sent, and not loaded"
CAUSES = {
    "divided-by-all-replicas": ("gradient-mean", r"after kill.* 0\.66\d* times the mean .* 2 replicas"),
    "summed-not-averaged": ("gradient-mean", r"step 1, .* is (3|2\.9|3\.0)\d* times the mean"),
    "mean-a-third-too-small": ("gradient-mean", r"step 1, .* 0\.66\d* times the mean"),
    "shrunk-after-the-vote": ("gradient-mean", r"step 1, .* 0\.66\d* times the mean"),
    "one-shard-lost": ("gradient-mean", "step 3, .* rank 1 is not the mean"),
    "gradient-kept-after-abort": ("gradient-mean", "after collective-error.* lost, stale, doubled"),
    "scheduler-steps-on-abort": ("replica-agreement", r"\(scheduler\) .* changed when step \d+ was aborted"),
    "optimizer-steps-on-abort": ("replica-agreement", r"stepped its optimizer after step \d+ was aborted"),
    "same-shard-for-all": ("data-accounting", "do they read the same shard"),
    "optimizer-not-healed": ("peer-heal", r"\(optimizer\)" + NOT_LOADED),
    "scheduler-not-healed": ("peer-heal", r"\(scheduler\)" + NOT_LOADED),
    "one-weight-not-healed": ("peer-heal", r"lm_head\.weight" + NOT_LOADED),
    "healed-through-bfloat16": ("peer-heal", r"tok_embeddings\.weight" + NOT_LOADED),
}
IN_OTHER_MODES = [
    ("diloco", "float32", "mean-a-third-too-small"),
    ("diloco", "bfloat16", "optimizer-not-healed"),
    ("local-sgd", "float32", "divided-by-all-replicas"),
    ("ddp", "bfloat16", "mean-a-third-too-small"),
]


def with_bug(folder, bug, sync="ddp", dtype="float32"):
    job = Job(
        workload="titan",
        replicas=3,
        min_replicas=2,
        ranks_per_replica=2,
        sync=sync,
        sync_every=2,
        steps=12,
        options={"layers": 1, "dtype": dtype, "planted_bug": bug},
        timeouts={"heartbeat": "3s", "collective": "6s", "join": "9s", "quorum": "10m", "start": "10m"},
    )
    faults = [
        CollectiveError(target="replica:0", at_step=4),
        Kill(target="replica:2", at_step=8, when="after-recovery"),
    ]
    expect = Expect(max_stall="90s", max_recovery="5m", skip=["loss-parity"])
    return trainquake.run(Scenario(job=job, faults=faults, expect=expect), out=folder / "run")


@pytest.mark.slow
def test_every_bug_can_be_asked_for_and_has_a_test():
    assert set(PLANTED_BUGS) == set(BUGS) == set(CAUSES)


@pytest.mark.soak
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sync", ["ddp", "diloco", "local-sgd"])
def test_the_healthy_job_passes_by_relations(tmp_path, sync, dtype):
    run = with_bug(tmp_path, None, sync, dtype)
    run.assert_passed()
    assert verdicts(run)["gradient-mean"] == verdicts(run)["data-accounting"] == "pass"
    assert not (run.folder / "baselines").exists()


@pytest.mark.parametrize(
    ("sync", "dtype", "bug"),
    [
        pytest.param(*case, marks=pytest.mark.slow if case[2] == "one-shard-lost" else pytest.mark.soak)
        for case in [*(("ddp", "float32", bug) for bug in CAUSES), *IN_OTHER_MODES]
    ],
)
def test_a_planted_bug_is_caught_with_its_cause(tmp_path, sync, dtype, bug):
    check, cause = CAUSES[bug]
    run = with_bug(tmp_path, bug, sync, dtype)
    run.assert_fails(check, match=cause)
    assert bug == "scheduler-steps-on-abort" or not run.known_defects
