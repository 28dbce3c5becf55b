"""A job with a planted bug has to fail. If it passes, the checks are blind here, and no other pass counts."""

import pytest

from trainquake import Expect, Job, Kill

#: For each built-in workload: the option that plants the bug, and the check that has to name its cause.
BUGS = {
    "titan": ({"planted_bug": "mean-a-third-too-small"}, "gradient-mean", r"0\.66\d* times the mean"),
    "tiny-llama": ({"without": ["unsaved-scheduler"]}, "replica-agreement", "learning rate|scheduler"),
}


@pytest.mark.smoke
def test_a_planted_bug_is_caught(chaos, sharded):
    workload = chaos.profile.job.workload or "tiny-llama"
    if chaos.profile.job.command or workload not in BUGS:
        chaos.skip("only a built-in workload can be given a bug")
    options, check, cause = BUGS[workload]
    job = Job(replicas=2, min_replicas=2, sync="ddp", options=options, **sharded)
    run = chaos.run(job, Kill(target="replica:1", at_step=6), expect=Expect(skip=["loss-parity"]))
    run.assert_fails(check, match=cause)
    # What follows from the bug may fail other checks too.
    for other in run.checks.values():
        if other.verdict == "fail":
            run.assert_fails(other.name)
