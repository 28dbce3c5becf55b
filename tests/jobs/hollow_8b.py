"""A torchft job with every tensor of Llama 3 8B, its gradients and Adam's state: 128 GB, laid over 2 GB.

It trains nothing, and gives the probe as much to read as the real one would. It prints what memory that took.
"""

import json
import os
import resource
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import torch
import torchft

from trainquake.host.workloads.titan import configs, train

release = train.prepared_release(is_on_cpu=True)
config = configs.config_for(release, SimpleNamespace(**json.loads(sys.argv[1])), Path(sys.argv[2]))
if hasattr(shape := release.model_of(config), "update_from_config"):
    shape.update_from_config(config=config)
with torch.device("meta"):
    model = shape.build()
print("weights:", sum(each.numel() for each in model.parameters()), "fused:", "wqkv" in str(model))

memory = torch.ones(max(each.numel() for each in model.parameters()) + 2**20)
offsets = iter(range(0, 2**20, 64))


def hollow(like):
    return memory[next(offsets) :][: like.numel()].view(like.shape)


for module in model.modules():
    module._parameters = {
        name: each if each is None else torch.nn.Parameter(hollow(each))
        for name, each in module._parameters.items()
    }
    module._buffers = {}
model.forward = lambda tokens: tokens.float().mean().requires_grad_()


class Idle(torch.optim.Optimizer):
    def step(self, closure=None):
        pass


optimizer = Idle(model.parameters(), {"lr": 0.1})
for parameter in model.parameters():
    parameter.grad = hollow(parameter)
    optimizer.state[parameter] = {"exp_avg": hollow(parameter), "exp_avg_sq": hollow(parameter)}
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
manager = torchft.Manager(
    pg=torchft.ProcessGroupGloo(timeout=timedelta(minutes=5)),
    state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
    load_state_dict=lambda state: None,
    min_replica_size=1,
    replica_id=f"hollow_{os.environ['REPLICA_GROUP_ID']}",
    timeout=timedelta(minutes=5),
    init_sync=False,
)
while True:
    manager.start_quorum()
    model(torch.randint(128256, (1, 8192))).backward()
    for parameter in model.parameters():
        manager.allreduce(parameter.grad).wait()
    if manager.should_commit():
        optimizer.step()
    print("grown by MB:", (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024, flush=True)
