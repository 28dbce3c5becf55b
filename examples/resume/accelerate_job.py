"""A loop with Accelerate's `save_state` and `load_state`.

trainquake resume -- python accelerate_job.py --out '{run_dir}/ck'

With --workaround each checkpoint gets its name only when it is whole.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--workaround", action="store_true")
args = parser.parse_args()

accelerator = Accelerator(cpu=not torch.cuda.is_available())
set_seed(0)
inputs = torch.randn(96, 8)
data = TensorDataset(inputs, (inputs @ torch.randn(8, 3)).argmax(1))
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 3))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=36)
# With a generator of its own, a new iterator leaves the global one alone.
loader = DataLoader(data, batch_size=8, generator=torch.Generator())
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

step = 0
if newest := max(args.out.glob("step-*"), default=None):
    accelerator.load_state(newest)
    step = int(newest.name.removeprefix("step-"))
while step < 36:
    for batch, labels in accelerator.skip_first_batches(loader, step % len(loader)):
        accelerator.backward(nn.functional.cross_entropy(model(batch), labels))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        step += 1
        if step % 8 == 0:
            folder = args.out / f"step-{step:04}"
            accelerator.save_state(args.out / "unfinished" if args.workaround else folder)
            accelerator.wait_for_everyone()
            if args.workaround and accelerator.is_main_process:
                (args.out / "unfinished").rename(folder)
            accelerator.wait_for_everyone()
accelerator.end_training()
