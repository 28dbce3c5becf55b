"""A user's job that records its samples, and says how it is to be replayed. `--halved` plants a mistake."""

import os
import sys

import torch
import torchft

import trainquake


def replayable(seed):
    torch.manual_seed(seed)
    inputs, model = torch.randn(10_000, 8), torch.nn.Linear(8, 1)
    return trainquake.Replayable(
        optimizer=torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
        loss=lambda ids: (model(inputs[ids]) - inputs[ids, :1]).square().mean(),
    )


def train(job, replica):
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        job.optimizer.load_state_dict,
        job.optimizer.state_dict,
        2,
        init_sync=False,
    )
    while True:
        first = (2 * manager.current_step() + replica) * 4
        ids = list(range(first, first + 4))
        manager.start_quorum()
        job.optimizer.zero_grad()
        loss = job.loss([each % 10_000 for each in ids])
        trainquake.record(loss=loss, samples=ids)
        loss.backward()
        for parameter in job.optimizer.param_groups[0]["params"]:
            manager.allreduce(parameter.grad).wait()
            parameter.grad /= 1 + ("--halved" in sys.argv)
        if manager.should_commit():
            job.optimizer.step()


if __name__ == "__main__":
    train(replayable(int(sys.argv[1])), int(os.environ["REPLICA_GROUP_ID"]))
