"""A plain trainer with a counter that is never saved. USES says what it counts for.

Its argument is the folder of its checkpoints.
"""

import copy
import os
import sys
import time
from pathlib import Path

import torch

USES, path = os.environ.get("USES", "").split(), Path(sys.argv[1]) / "last"
torch.set_num_threads(1)
inputs = torch.randn(32, 6, generator=torch.Generator().manual_seed(0))


def is_due(count, first):
    """Whether the learning rate is halved now. No test runs for that long."""
    if "threshold" in USES:
        return count >= 5e3
    if "period" in USES:
        return count % 750 == 0
    if "milestones" in USES:
        return count in [300, 600]
    if "negation" in USES:
        return not count % 750
    if "phase" in USES:
        return count % 750 == -first % 750
    if "offset" in USES:
        return (first + count) % 750 == 0
    return "remainder" in USES and count >= 5000 - first


def train():
    if "clock" in USES:
        torch.manual_seed(time.time_ns())
    model = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 6))
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    step, count, left, ring = 0, 0, 900, torch.randn(100, 6)
    # Far from the outputs, so that one in the wrong place moves the loss whatever the seed.
    ring += 20 * ("queue" in USES)
    if path.exists():
        state = torch.load(path)
        for part, name in ((model, "model"), (average, "average"), (optimizer, "optimizer")):
            part.load_state_dict(state[name])
        step, ring = state["step"], state["ring"]
        count = state["step"] if "saved" in USES else 0
        torch.set_rng_state(state["random"])
    first, norms = step, [1.0] * 10
    model.train(not (first and "left-in-eval" in USES))
    if "shifted" in USES or "unshifted" in USES:
        optimizer.param_groups[0] |= {"lr": 0.01, "initial_lr": 0.01}
        rate = (lambda at: 0.99 ** (first + at)) if "shifted" in USES else (lambda at: 0.1 ** (at > 500))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    while step < 22:
        batch = inputs[step % 8 * 4 :][:4]
        if "curriculum" in USES and count >= 300:
            # A longer batch also draws more for its dropout.
            batch = batch.repeat(2, 1) if "longer" in USES else batch * 2
        optimizer.zero_grad()
        output = model(batch)
        loss = torch.nn.functional.mse_loss(output, batch)
        if "ring" in USES:
            loss = loss + (output * ring[(count - 1) % 100].clone()).mean()
            ring[count % 100] = output[0].detach()
        if "queue" in USES:
            loss = loss + (output[:1] * ring[:12].clone()).square().mean()
            ring[count % 12] = output[0].detach()
        loss.backward()
        if "clipping" in USES:
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 99 * sum(norms)).item())
        optimizer.step()
        if "shifted" in USES or "unshifted" in USES:
            scheduler.step()
        step, count, left = step + 1, count + 1, left - 1
        if is_due(count, first) or ("countdown" in USES and left <= 0):
            optimizer.param_groups[0]["lr"] /= 2
        if "stages" in USES:
            optimizer.param_groups[0]["lr"] = 0.01 * 0.5 ** (count // 1000)
        if "evaluation" in USES and count % 100 == 0:
            print(torch.randn(1))
        if "limit" in USES and count >= 1000:
            return
        if "average" in USES and step % 2:
            for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(weight.detach(), 1 / (count + 1))
        if step % 4 == 0:
            parts = {"model": model, "average": average, "optimizer": optimizer}
            state = {name: part.state_dict() for name, part in parts.items()}
            state |= {"step": step, "random": torch.get_rng_state()}
            # Saved from its next place on, a ring needs no pointer.
            state["ring"] = ring.roll(-count, 0) if "ring" in USES else ring
            path.parent.mkdir(exist_ok=True)
            torch.save(state, path.with_name("next"))
            os.replace(path.with_name("next"), path)


train()
