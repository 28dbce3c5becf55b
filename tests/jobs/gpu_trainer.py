"""A plain trainer with the habits of GPU jobs. Its argument is the folder of its checkpoints.

DEVICE is "cuda", or "cpu" for the stand-in. GRAPH is what it replays: "passes", "step" or "two-steps". With
COPIES it saves `non_blocking` copies: "awaited", or "too-early". BUG is "optimizer" or "data".
"""

import contextlib
import os
import sys
from pathlib import Path

import stand_in_gpu
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import trainquake

DEVICE = os.environ.get("DEVICE", "cpu")
GRAPH, COPIES, BUG = (os.environ.get(name, "") for name in ("GRAPH", "COPIES", "BUG"))
IS_REAL, STEPS, EVERY, WARM_UP = DEVICE == "cuda", 22, 4, 2
AT_ONCE = 2 if GRAPH == "two-steps" else 1
if not IS_REAL:
    stand_in_gpu.install()
synchronize = torch.cuda.synchronize if IS_REAL else stand_in_gpu.synchronize

torch.set_num_threads(1)
torch.manual_seed(0)
data = torch.randn(STEPS, 4, 6).to(DEVICE)
# The second layer is large enough to be shortened on the device.
model = nn.Sequential(nn.Linear(6, 200), nn.Tanh(), nn.Linear(200, 200), nn.Linear(200, 6)).to(DEVICE)
if GRAPH:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.9)
else:
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
path, step, position = Path(sys.argv[1], "state.pt"), 0, 0
if path.exists():
    saved = torch.load(path, map_location=DEVICE)
    stand_in_gpu.counters_moved = True
    model.load_state_dict(saved["model"])
    if BUG != "optimizer":
        optimizer.load_state_dict(saved["optimizer"])
    step = saved["step"]
    position = 0 if BUG == "data" else step


def train(batches, updates=True):
    for batch in batches:
        optimizer.zero_grad(set_to_none=False)
        loss = nn.functional.mse_loss(model(batch), batch)
        trainquake.record(doubled=2 * loss)
        loss.backward()
        if updates:
            optimizer.step()


def captured():
    graph = torch.cuda.CUDAGraph() if IS_REAL else stand_in_gpu.new_graph()
    with torch.cuda.graph(graph) if IS_REAL else contextlib.ExitStack() as stack:
        if not IS_REAL:
            graph.capture_begin()
            stack.callback(graph.capture_end)
        train(static, updates=GRAPH != "passes")
    return graph


def keep_busy():
    if IS_REAL:
        torch.cuda._sleep(2_000_000_000)
    else:
        stand_in_gpu.keep_busy()


def copy_to_cpu(tensor):
    if tensor.dim() == 0:
        return tensor
    return tensor.to("cpu", non_blocking=True) if IS_REAL else stand_in_gpu.copy_to_cpu(tensor)


def save():
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
    if COPIES:
        state = tree_map_only(torch.Tensor, copy_to_cpu, state)
    if COPIES == "awaited":
        synchronize()
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, path.with_suffix(".tmp"))
    path.with_suffix(".tmp").rename(path)
    synchronize()


static, graph, first = data[:AT_ONCE].clone(), None, step
while step < STEPS:
    if COPIES and (step + 1) % EVERY == 0:
        keep_busy()
    static.copy_(data[position : position + AT_ONCE])
    if GRAPH and step >= first + WARM_UP:
        graph = graph or captured()
        graph.replay()
        if GRAPH == "passes":
            optimizer.step()
    else:
        train(static)
    step, position = step + AT_ONCE, position + AT_ONCE
    if step % EVERY == 0:
        save()
