"""After a resume in mid-epoch, GradientAccumulationScheduler does not accumulate until the next epoch."""

import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import GradientAccumulationScheduler, ModelCheckpoint


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.schedule = GradientAccumulationScheduler({0: 4})

    def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
        return (self.weight - batch).square().mean()

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_start(self) -> None:
        if "--workaround" in sys.argv:
            self.trainer.accumulate_grad_batches = self.schedule.get_accumulate_grad_batches(
                self.current_epoch
            )


class Loader:
    """Twelve batches, and a position that Lightning saves and restores."""

    position = 0

    def __len__(self) -> int:
        return 12

    def __iter__(self) -> Iterator[torch.Tensor]:
        while self.position < len(self):
            self.position += 1
            yield torch.tensor(float(self.position))

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


def train(folder: str, checkpoint: str | None = None) -> int:
    model = Model()
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[model.schedule, saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, Loader(), ckpt_path=checkpoint)
    return trainer.global_step


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        expected = train(f"{folder}/whole")
        got = train(f"{folder}/resumed", f"{folder}/whole/step=1.ckpt")
    print(f"updates, uninterrupted: {expected}")
    print(f"updates, resumed:       {got}")
    return 0 if got == expected else 1


if __name__ == "__main__":
    sys.exit(main())
