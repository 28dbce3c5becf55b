"""A loader's state is in the checkpoint of an epoch's end, and a resume does not give it back."""

import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen: list[int] = []

    def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
        self.seen.append(int(batch))
        return (self.weight - batch).square().mean()

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Stream:
    """Each epoch takes the next three samples of a stream."""

    position = 0

    def __len__(self) -> int:
        return 3

    def __iter__(self) -> Iterator[torch.Tensor]:
        for _ in range(len(self)):
            self.position += 1
            yield torch.tensor(float(self.position))

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


def train(folder: str, checkpoint: str | None = None) -> list[int]:
    model = Model()
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1)
    stream = Stream()
    if checkpoint and "--workaround" in sys.argv:
        stream.load_state_dict(
            torch.load(checkpoint)["loops"]["fit_loop"]["state_dict"]["combined_loader"][0]
        )
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, stream, ckpt_path=checkpoint)
    return model.seen


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        expected = train(f"{folder}/whole")[3:]
        got = train(f"{folder}/resumed", f"{folder}/whole/step=3.ckpt")
    print(f"samples from step 4, uninterrupted: {expected}")
    print(f"samples from step 4, resumed:       {got}")
    return 0 if got == expected else 1


if __name__ == "__main__":
    sys.exit(main())
