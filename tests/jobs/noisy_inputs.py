"""A trainer that draws noise for its inputs before each forward pass. Its argument is its folder.

GENERATOR says what it draws from, and UNSEEDED leaves that unseeded. With a BUG it saves the generator's
state and does not load it, or loads it and then seeds it again.
"""

import functools
import os
import random
import sys
from pathlib import Path

import numpy
import torch

BUG, folder = os.environ.get("BUG"), Path(sys.argv[1])
torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
inputs, step = torch.randn(22, 8, 4), 0
own_torch, own_numpy, own_python = torch.Generator(), numpy.random.default_rng(), random.Random()
set_bits = functools.partial(setattr, own_numpy.bit_generator, "state")
draw, get_state, set_state, seed = {
    "numpy": (numpy.random.rand, numpy.random.get_state, numpy.random.set_state, numpy.random.seed),
    "python": (random.random, random.getstate, random.setstate, random.seed),
    "own-python": (own_python.random, own_python.getstate, own_python.setstate, own_python.seed),
    "own-torch": (
        lambda: torch.rand(1, generator=own_torch),
        own_torch.get_state,
        own_torch.set_state,
        own_torch.manual_seed,
    ),
    "own-numpy": (
        own_numpy.random,
        lambda: own_numpy.bit_generator.state,
        set_bits,
        lambda number: set_bits(numpy.random.PCG64(number).state),
    ),
}[os.environ.get("GENERATOR", "numpy")]
seed(int.from_bytes(os.urandom(4), "big") if "UNSEEDED" in os.environ else 0)

folder.mkdir(exist_ok=True)
if (folder / "last.pt").exists():
    saved = torch.load(folder / "last.pt", weights_only=False)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]
    if BUG != "not-loaded":
        set_state(saved["random"])
    if BUG == "seeded-again":
        seed(0)

while step < len(inputs):
    optimizer.zero_grad()
    model(inputs[step] + draw()).square().mean().backward()
    optimizer.step()
    if (step := step + 1) % 4 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state | {"step": step, "random": get_state()}, folder / "next")
        (folder / "next").replace(folder / "last.pt")
