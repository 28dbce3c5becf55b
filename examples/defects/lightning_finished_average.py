"""A start of a finished job leaves the raw weights in the model, not the average of EMAWeightAveraging."""

import sys
import tempfile
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch.utils.data import DataLoader


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
        return (self.weight - batch).square().mean()

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def train(folder: str, checkpoint: str | None = None) -> float:
    model = Model()
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=2,
        callbacks=[EMAWeightAveraging(decay=0.9), saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(torch.arange(4.0)), ckpt_path=checkpoint)
    if checkpoint and "--workaround" in sys.argv:
        model.load_state_dict(torch.load(checkpoint)["state_dict"])
    return model.weight.item()


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        expected = train(f"{folder}/whole")
        got = train(f"{folder}/resumed", f"{folder}/whole/step=8.ckpt")
    print(f"weight after fit, uninterrupted: {expected}")
    print(f"weight after fit, resumed:       {got}")
    return 0 if got == expected else 1


if __name__ == "__main__":
    sys.exit(main())
