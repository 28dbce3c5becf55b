"""A trainer that keeps a best model with `torch.save`, while no hook sees it write its checkpoint.

Variables: WRITER is "pickle", "thread", or "late", for a thread that begins a step after its save. BEST_AT
lists the steps of the best models. BUG plants a mistake.
"""

import copy
import os
import pickle
import sys
import threading
from pathlib import Path

import torch
from torch import nn

WRITER, BUG = (os.environ.get(name, "") for name in ("WRITER", "BUG"))
(folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
torch.set_num_threads(1)
torch.manual_seed(0)
inputs = torch.randn(18, 6, 5)
targets = inputs @ torch.randn(5, 2)
model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


def state(step):
    return copy.deepcopy({"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()})


def write(saved):
    (folder / "staging").write_bytes(pickle.dumps(saved))
    (folder / "staging").replace(folder / "checkpoint")


start, waiting = 0, {}
if (folder / "checkpoint").exists():
    saved = pickle.loads((folder / "checkpoint").read_bytes())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["step"]
for step in range(start + 1, len(inputs) + 1):
    before = state(step)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs[step - 1]), targets[step - 1]).backward()
    optimizer.step()
    if str(step) in os.environ.get("BEST_AT", "4").split(","):
        torch.save(model.state_dict(), folder / "best.part")
        (folder / "best.part").replace(folder / "best.pt")
    if step % 4 == 0:
        waiting[step + (WRITER == "late")] = before if BUG == "saves-the-step-before" else state(step)
    if step in waiting and WRITER == "pickle":
        write(waiting.pop(step))
    elif step in waiting:
        (writer := threading.Thread(target=write, args=[waiting.pop(step)])).start()
        writer.join()
