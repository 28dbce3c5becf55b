"""Lightning's Trainer, resumed from its last checkpoint.

trainquake resume -- python lightning_job.py --out '{run_dir}/ck'

With --workaround its data loader and its random state are in the checkpoint.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--workaround", action="store_true")
args = parser.parse_args()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 3))
        self.random_state = None

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=36)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_save_checkpoint(self, checkpoint):
        if args.workaround:
            checkpoint["random_state"] = torch.get_rng_state()

    def on_load_checkpoint(self, checkpoint):
        self.random_state = checkpoint.get("random_state")

    def on_train_batch_start(self, batch, index):
        if self.random_state is not None:
            torch.set_rng_state(self.random_state)
            self.random_state = None


lightning.seed_everything(0)
inputs = torch.randn(96, 8)
data = TensorDataset(inputs, (inputs @ torch.randn(8, 3)).argmax(1))
# With a generator of its own, a new iterator leaves the global one alone.
loader = (StatefulDataLoader if args.workaround else DataLoader)(
    data, batch_size=8, generator=torch.Generator()
)
trainer = lightning.Trainer(
    max_steps=36,
    callbacks=[ModelCheckpoint(args.out, every_n_train_steps=8, save_last=True)],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
last = args.out / "last.ckpt"
trainer.fit(Classifier(), loader, ckpt_path=last if last.exists() else None)
