"""A plain trainer that keeps its state in variables of its own. BUG plants a mistake, and USES adds parts.

It sets no seed for its weights. Its argument is the folder of its checkpoints.
"""

import collections
import copy
import os
import pickle
import sys
import time
from pathlib import Path

import torch
from torch import nn

BUG, USES = os.environ.get("BUG", ""), os.environ.get("USES", "").split()
STEPS, EVERY, EPOCH, BATCH = 22, 4, 8, 4
folder = Path(sys.argv[1])
torch.set_num_threads(1)
source = torch.Generator().manual_seed(0)
inputs = torch.randn(EPOCH * BATCH, 6, generator=source)
targets = inputs @ torch.randn(6, 2, generator=source)
vocabulary = {f"word {number}": number for number in range(1900)}
documents = [[number] * 5 for number in range(900)]


def update_by_hand(model, run):
    for name, weight in model.named_parameters():
        speed = run["speeds"][name] = 0.9 * run["speeds"].get(name, 0) + weight.grad
        weight.data -= 0.01 * speed


def save(state, name):
    folder.mkdir(exist_ok=True)
    with open(folder / "next", "wb") as file:
        (pickle.dump if "pickle" in USES else torch.save)(state, file)
    os.replace(folder / "next", folder / name)


def load(name):
    with open(folder / name, "rb") as file:
        return pickle.load(file) if "pickle" in USES else torch.load(file, weights_only=False)


def train():
    if "clock" in USES:
        torch.manual_seed(time.time_ns())
    model = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.1 * ("dropout" in USES)), nn.Linear(16, 2))
    scratch = copy.deepcopy(model)
    trained = model[2] if "unfreezing" in USES else model
    optimizer = None if "by-hand" in USES else torch.optim.Adam(trained.parameters(), lr=0.01)
    run = {"step": 0, "updates": 0, "restarts": 0, "best": 1e9, "speeds": {}}
    run |= {
        "objective": "l1_loss",
        "scale": 1.0,
        "average": torch.zeros(146),
        "seen": torch.zeros(STEPS + 9, 6),
    }
    run["queue"] = collections.deque(maxlen=3)
    run |= {"since_decay": 0, "offset": time.time() % 1 * ("clock" in USES)}
    # Too large for the probe to read.
    run["bank"] = torch.zeros(1_100_000 if "bank" in USES else 1)
    # A teacher's pass comes before the model's, and moves its statistics by the noise.
    teacher = nn.BatchNorm1d(6).requires_grad_(False) if "teacher" in USES else None
    for _ in range(2 * ("warm-up" in USES)):
        model(inputs[:BATCH]).sum().backward()
        optimizer.step()
    if (folder / "last").exists():
        state = load("last")
        model.load_state_dict(state["model"], assign=BUG == "assign")
        model.train(BUG != "eval")
        if "unfreezing" in USES and state["run"]["step"] > 5:
            optimizer.add_param_group({"params": model[0].parameters()})
        if teacher:
            teacher.load_state_dict(state["teacher"])
        if optimizer:
            optimizer.load_state_dict(state["optimizer"])
        run |= {key: value for key, value in state["run"].items() if key not in BUG.split()}
        run["restarts"] += "restart-count" in USES
    while run["step"] < STEPS:
        rows = slice(first := run["step"] % EPOCH * BATCH, first + BATCH)
        if "unfreezing" in USES and run["step"] == 5:
            optimizer.add_param_group({"params": model[0].parameters()})
        # As a replay buffer is, it is filled before the pass.
        run["seen"][run["step"]] = inputs[first]
        model.zero_grad()
        if teacher:
            with torch.no_grad():
                teacher(inputs[rows] + torch.randn(BATCH, 6))
        output = model(inputs[rows] + run["offset"] / 10) + run["bank"][0]
        loss = (
            getattr(nn.functional, run["objective"])(output, targets[rows])
            * run["scale"]
            * min(1, (run["updates"] + 1) / 30)
        )
        (loss + 0.01 * sum((output * earlier).mean() for earlier in run["queue"])).backward()
        optimizer.step() if optimizer else update_by_hand(model, run)
        run["queue"].append(output.detach())
        run["bank"][0] += 0.05 * ("bank" in USES)
        run["since_decay"] += 1
        run["step"], run["updates"] = run["step"] + 1, run["updates"] + 1
        run["objective"], run["scale"] = (
            "mse_loss" if run["step"] == 3 else run["objective"],
            run["scale"] * 0.9999,
        )
        run["average"].lerp_(nn.utils.parameters_to_vector(model.parameters()).detach(), 0.1)
        if run["step"] % EVERY == 0:
            scratch.load_state_dict(model.state_dict())
            # The first model is the best one.
            if run["step"] < run["best"]:
                run["best"] = run["step"]
                save(scratch.state_dict(), "best")
            save(
                {
                    "model": model.state_dict(),
                    "teacher": teacher and teacher.state_dict(),
                    "optimizer": optimizer and optimizer.state_dict(),
                    "run": {key: value for key, value in run.items() if f"unsaved-{key}" != BUG},
                },
                "last",
            )
    if "text" in USES:
        (folder / "average.txt").write_text("".join(f"{number:+.6e}\n" for number in run["average"]))


train()
