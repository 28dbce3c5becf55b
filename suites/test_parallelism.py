"""TorchTitan's replicas, split by tensors and into a pipeline. A rank is compared with its counterparts."""

import pytest

from trainquake import Job, Kill


@pytest.mark.parametrize(
    ("options", "target"),
    [
        ({"tensor_parallel": 2, "dtype": "bfloat16"}, "replica:1/rank:1"),
        ({"pipeline_parallel": 2, "layers": 2}, "replica:1/stage:1"),
    ],
    ids=["tensor", "pipeline"],
)
def test_a_split_replica_is_healed_rank_by_rank(chaos, sharded, options, target):
    if chaos.profile.job.workload != "titan":
        chaos.skip("it is for TorchTitan")
    job = Job(replicas=2, min_replicas=2, sync="ddp", options=options, **sharded)
    run = chaos.run(job, Kill(target=target, at_step=6))
    run.assert_peer_heal()
    run.assert_replica_agreement()
    run.assert_gradient_mean()
    assert len(run.heals) == sharded["ranks_per_replica"]
