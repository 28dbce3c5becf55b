"""A plain trainer on two sources of data, which never restores its random state.

USES chooses how it mixes them, and BUG plants a mistake. Its argument is the folder of its checkpoint.
"""

import collections
import itertools
import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

BUG, USES = os.environ.get("BUG", ""), os.environ.get("USES", "")
STEPS, EVERY, BATCH = 26, 5, 4
ODDS = [float(odds) for odds in os.environ.get("ODDS", "0.3 0.7").split()]
folder = Path(sys.argv[1])
torch.set_num_threads(1)
torch.manual_seed(0)
sources = [torch.randn(rows, 7) for rows in (int(os.environ.get("ROWS", 32)), 12)]
model = nn.Sequential(nn.Dropout(0.1), nn.Linear(6, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def takes_the_second(odds):
    if "weights" in USES:
        return random.choices([False, True], [1 - odds, odds])[0]
    return np.random.rand() < odds


def by_odds(first):
    for drawn in itertools.count(0 if BUG == "schedule" else first):
        source = sources[int(takes_the_second(ODDS[drawn >= 8]))]
        yield source[torch.randint(len(source), [8 * BATCH])]


class Masked(torch.utils.data.Dataset):
    """Hides one feature of some samples. It draws again until it has a small one."""

    def __init__(self, odds):
        self.odds = odds

    def __len__(self):
        return len(sources[0])

    def __getitem__(self, index):
        row = sources[0][index].clone()
        if random.random() < self.odds:
            while (hidden := random.randrange(6)) in row[:6].topk(4).indices:
                pass
            row[hidden] = 0
        return row


def by_a_loader(first):
    epoch, place = divmod(first, len(sources[0]) // 8)
    for number in itertools.count(epoch):
        masked = Masked(ODDS[number - epoch * (BUG == "schedule") > 0])
        loader = torch.utils.data.DataLoader(masked, 8, num_workers=int("worker" in USES))
        yield from itertools.islice(loader, place, None)
        place = 0


def cycling(source, first):
    epoch, place = divmod(first, len(source) // BATCH)
    for number in itertools.count(epoch):
        is_lost = BUG == "shuffle" and source is sources[1] and number == epoch
        order = np.random.default_rng(0 if is_lost else number).permutation(len(source))
        yield from source[order].split(BATCH)[place:]
        place = 0


def ahead(batches, count):
    waiting = collections.deque(itertools.islice(batches, count))
    for batch in batches:
        waiting.append(batch)
        yield waiting.popleft()


step = 0
if (folder / "last").exists():
    state = torch.load(folder / "last")
    model.load_state_dict(state["model"])
    step = state["step"]
    torch.manual_seed(step)
    del state
first_step = step
if USES == "streams":
    batches = map(torch.cat, zip(*(cycling(source, step) for source in sources), strict=True))
elif "loader" in USES:
    batches = by_a_loader(step)
else:
    batches = ahead(by_odds(step), 3 * ("ahead" in USES))
while step < STEPS:
    batch = next(batches)
    optimizer.zero_grad()
    nn.functional.mse_loss(model(batch[:, :6]), batch[:, 6:]).backward()
    optimizer.step()
    step += 1
    if "evaluation" in USES and (step - first_step) % 3 == 0:
        with torch.no_grad():
            print(takes_the_second(0.5))
    if step % EVERY == 0:
        folder.mkdir(exist_ok=True)
        torch.save({"step": step, "model": model.state_dict()}, folder / "next")
        os.replace(folder / "next", folder / "last")
