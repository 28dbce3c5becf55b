"""A torchft job whose model is split over two ranks. It knows nothing of trainquake.

`--bug` plants a mistake in one rank alone, so that the other rank's comparisons cannot show it.
"""

import argparse
import itertools
import os
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchft.local_sgd import DiLoCo

parser = argparse.ArgumentParser()
parser.add_argument("split", choices=["tensor", "pipeline", "fsdp"])
parser.add_argument("--bug", default="")
parser.add_argument("--diloco", action="store_true")
args = parser.parse_args()

torch.set_num_threads(1)
dist.init_process_group("gloo")
replica, rank = int(os.environ["REPLICA_GROUP_ID"]), dist.get_rank()
bug = args.bug if rank == 1 else ""
torch.manual_seed(0)
teacher = torch.randn(16, 4)
model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))

if args.split != "pipeline":
    mesh = init_device_mesh("cpu", (2,))
    if args.split == "tensor":
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    else:
        fully_shard(model, mesh=mesh)

    def backward(inputs, labels):
        nn.functional.cross_entropy(model(inputs), labels).backward()

else:
    model = model[:2] if rank == 0 else model[2:]
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.cross_entropy)

    def backward(inputs, labels):
        schedule.step(inputs) if rank == 0 else schedule.step(target=labels)


optimizer = torch.optim.Adam(model.parameters(), lr=0.02)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def load(state):
    model.load_state_dict(state["model"])
    if bug != "optimizer-not-healed":
        optimizer.load_state_dict(state["optimizer"])


manager = torchft.Manager(
    pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=2)),
    state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
    load_state_dict=load,
    min_replica_size=2,
    use_async_quorum=False,
    replica_id=f"split_{replica}",
    timeout=timedelta(seconds=20),
    init_sync=False,
)
shard = 2 * replica + rank * (args.split == "fsdp" and bug != "same-shard")


def train_on(position):
    generator = torch.Generator().manual_seed(shard * 10**6 + position)
    inputs = torch.randn(256, 16, generator=generator)
    optimizer.zero_grad()
    backward(inputs, (inputs @ teacher + 2 * torch.randn(256, 4, generator=generator)).argmax(1))


if args.diloco:
    # The position is in no state dict.
    positions, outer = itertools.count(), torch.optim.SGD(model.parameters(), lr=0.7)
    with DiLoCo(manager, [model], optimizer, outer, sync_every=2):
        while True:
            first = 2 * (next(positions) if args.bug == "data-starts-over" else manager.current_step())
            for position in (first, first + 1):
                train_on(position)
                optimizer.step()
while True:
    manager.start_quorum()
    train_on(manager.current_step())
    with torch.no_grad():
        for parameter in model.parameters():
            manager.allreduce(local(parameter.grad)).wait()
            if bug == "divided-by-all":
                parameter.grad *= manager.num_participants() / 3
    if manager.should_commit():
        optimizer.step()
