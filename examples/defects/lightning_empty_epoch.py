"""A resume from a step's checkpoint at an epoch's last batch leaves out an epoch of a StatefulDataLoader."""

import sys
import tempfile
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
        return (self.weight - batch).square().mean()

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(folder: str, checkpoint: str | None = None) -> int:
    model = Model()
    every = None if "--workaround" in sys.argv else 4
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=every)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, StatefulDataLoader(torch.arange(4.0)), ckpt_path=checkpoint)
    return trainer.global_step


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        expected = train(f"{folder}/whole")
        got = train(f"{folder}/resumed", f"{folder}/whole/step=4.ckpt")
    print(f"updates, uninterrupted: {expected}")
    print(f"updates, resumed:       {got}")
    return 0 if got == expected else 1


if __name__ == "__main__":
    sys.exit(main())
