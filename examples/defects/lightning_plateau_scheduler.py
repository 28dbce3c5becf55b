"""A checkpoint is saved before ReduceLROnPlateau has seen the epoch, and a resume never makes up for that."""

import sys
import tempfile
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.rates: list[float] = []

    def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
        self.rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])
        self.log("flat", 1.0, on_step=False, on_epoch=True)
        return (self.weight - batch).square().mean()

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "flat"}}


def train(folder: str, checkpoint: str | None = None) -> list[float]:
    model = Model()
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=4,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(torch.arange(2.0)), ckpt_path=checkpoint)
    return model.rates


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        expected = train(f"{folder}/whole")[4:]
        got = train(f"{folder}/resumed", f"{folder}/whole/step=4.ckpt")
    print(f"rates from step 5, uninterrupted: {expected}")
    print(f"rates from step 5, resumed:       {got}")
    return 0 if got == expected else 1


if __name__ == "__main__":
    sys.exit(main())
