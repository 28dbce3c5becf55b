"""A plain job on two nodes that exchanges its gradients over RDMA, and resumes from its checkpoint."""

import ctypes
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

verbs, checkpoint = ctypes.CDLL(sys.argv[1]), Path(sys.argv[2], "state.pt")
dist.init_process_group("gloo")
rank, end, numbers = dist.get_rank(), verbs.create(b"rxe0"), [None, None]
dist.all_gather_object(numbers, verbs.number(end))
assert verbs.join(end, b"10.9.0.1", numbers[1 - rank]) == 0

torch.manual_seed(0)
model = torch.nn.Linear(8, 1, bias=False)
optimizer, done = torch.optim.SGD(model.parameters(), lr=0.05), 0
if checkpoint.exists():
    weights, done = torch.load(checkpoint)
    model.load_state_dict(weights)
for step in range(done, 12):
    inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(2 * step + rank))
    optimizer.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    own, theirs = model.weight.grad, torch.empty(1, 8)
    for verb, tensor in ((verbs.put, own), (verbs.take, theirs)):
        if status := verb(end, ctypes.c_void_p(tensor.data_ptr()), 32, 60_000):
            raise RuntimeError(f"a work request ended with status {status}")
    own.add_(theirs).div_(2)
    optimizer.step()
    if rank == 0 and step % 2:
        torch.save((model.state_dict(), step + 1), f"{checkpoint}.new")
        os.replace(f"{checkpoint}.new", checkpoint)
dist.barrier()
