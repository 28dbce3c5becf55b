"""With max_steps, a resume at an epoch's end adds a batch to that epoch and steps its scheduler again."""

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
        return (self.weight - batch).square().mean()

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def train(folder: str, checkpoint: str | None = None) -> list[float]:
    model = Model()
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1)
    length = {"max_epochs": 3} if "--workaround" in sys.argv else {"max_steps": 9}
    trainer = pl.Trainer(
        accelerator="cpu",
        **length,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(torch.arange(3.0)), ckpt_path=checkpoint)
    return model.rates


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        expected = train(f"{folder}/whole")[3:]
        got = train(f"{folder}/resumed", f"{folder}/whole/step=3.ckpt")
    print(f"rates from step 4, uninterrupted: {expected}")
    print(f"rates from step 4, resumed:       {got}")
    return 0 if got == expected else 1


if __name__ == "__main__":
    sys.exit(main())
