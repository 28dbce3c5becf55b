"""A user's LocalSGD or DiLoCo job whose optimizers hold the parameters in another order than the model."""

import itertools
import os
import sys

import torch
import torchft
from torchft.local_sgd import DiLoCo, LocalSGD

import trainquake


def build(diloco):
    torch.manual_seed(0)
    inputs, model = torch.randn(10_000, 8), torch.nn.Linear(8, 1)

    def optimizer(rate):
        return torch.optim.SGD([{"params": [model.bias]}, {"params": [model.weight]}], lr=rate)

    return model, trainquake.Replayable(
        optimizer=optimizer(0.05),
        outer_optimizers=[optimizer(0.7)] * diloco,
        loss=lambda ids: (model(inputs[ids]) - inputs[ids, :1]).square().mean(),
    )


def local_sgd(seed):
    return build(diloco=False)[1]


def diloco(seed):
    return build(diloco=True)[1]


def train(model, job, replica):
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        model.load_state_dict,
        model.state_dict,
        2,
        init_sync=False,
        use_async_quorum=False,
    )
    if job.outer_optimizers:
        synchroniser = DiLoCo(manager, [model], job.optimizer, job.outer_optimizers[0], sync_every=2)
    else:
        synchroniser = LocalSGD(manager, model, job.optimizer, sync_every=2)
    with synchroniser:
        for count in itertools.count():
            ids = [(2 * count + replica) % 10_000]
            job.optimizer.zero_grad()
            loss = job.loss(ids)
            trainquake.record(loss=loss, samples=ids)
            loss.backward()
            job.optimizer.step()


if __name__ == "__main__":
    train(*build(sys.argv[1] == "diloco"), int(os.environ["REPLICA_GROUP_ID"]))
