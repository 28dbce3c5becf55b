"""Under repeated faults the job learns what its fault-free twin learns."""

import pytest

from trainquake import Expect, Job, Kill


def three_kills(chaos):
    if "loss-parity" in chaos.profile.expect.skip:
        chaos.skip("the profile leaves out loss-parity")
    steps = 3 * (chaos.profile.job.steps or 50)
    return steps, [Kill(target="random", at_step=steps * quarter // 4) for quarter in (1, 2, 3)]


@pytest.mark.parametrize("sync", ["ddp", "diloco", "local-sgd"])
def test_loss_follows_the_baseline_through_repeated_kills(chaos, sync):
    steps, kills = three_kills(chaos)
    job = Job(replicas=3, min_replicas=2, sync=sync, steps=steps)
    chaos.run(job, *kills, expect=Expect(min_loss_drop=0.1)).assert_loss_parity()


def test_loss_follows_the_baseline_under_streaming_diloco(chaos):
    steps, kills = three_kills(chaos)
    options = {"fragments": 2, "fragment_sync_delay": 1}
    job = Job(replicas=3, min_replicas=2, sync="diloco", sync_every=4, steps=steps, options=options)
    run = chaos.run(job, *kills, expect=Expect(run_baseline="always"))
    run.assert_loss_parity()
    run.assert_replica_agreement()
