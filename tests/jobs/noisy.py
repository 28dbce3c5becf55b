"""A plain trainer whose samples are hidden under noise. BUG plants a mistake, and USES chooses its loss.

Its argument is the folder of its checkpoint.
"""

import os
import random
import sys
from pathlib import Path

import torch
from torch import nn

BUG, USES = os.environ.get("BUG", ""), os.environ.get("USES", "")
STEPS, EVERY, EPOCH, BATCH = 22, 4, 6, 8
folder = Path(sys.argv[1])
torch.set_num_threads(1)
torch.manual_seed(0)
inputs, labels = torch.randn(EPOCH * BATCH, 6), torch.randn(EPOCH * BATCH, 6)


class Model(nn.Linear):
    def forward(self, noisy, targets=None):
        output = super().forward(noisy)
        return output if targets is None else (output - targets).square().mean()


model, sampler = Model(6, 6), torch.Generator().manual_seed(1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
step, read, order_seed = 0, 0, random.randrange(2**31)
if (folder / "last").exists():
    state = torch.load(folder / "last")
    model.load_state_dict(state["model"])
    step, read = state["step"], 0 if BUG == "position" else state["step"]
    order_seed = order_seed if BUG == "order" else state["order_seed"]
    if BUG != "sampler":
        sampler.set_state(state["sampler"])
    if USES not in ("denoising", "in-order"):
        torch.set_rng_state(state["random"])
    del state
while step < STEPS:
    epoch, place = divmod(read, EPOCH)
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(order_seed + epoch))
    order = order.sort().values if USES == "in-order" else order
    rows, noise = order[place * BATCH :][:BATCH], torch.randn(BATCH, 6)
    rows = torch.randint(len(inputs), [BATCH], generator=sampler) if USES == "sampling" else rows
    noisy = inputs[rows] + 0.1 * noise
    optimizer.zero_grad()
    if USES == "denoising":
        nn.functional.mse_loss(model(noisy), noise).backward()
    elif USES in ("labelled", "in-order", "sampling"):
        model(noisy, labels[rows]).backward()
    else:
        model(noisy).square().mean().backward()
    optimizer.step()
    step, read = step + 1, read + 1
    if step % EVERY == 0:
        folder.mkdir(exist_ok=True)
        saved = {"step": step, "order_seed": order_seed, "random": torch.get_rng_state()}
        torch.save(saved | {"model": model.state_dict(), "sampler": sampler.get_state()}, folder / "next")
        os.replace(folder / "next", folder / "last")
