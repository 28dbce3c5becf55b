"""A job on the Trainer of PyTorch Lightning."""

import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import tiny_job
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, RichProgressBar
from pytorch_lightning.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from torch.utils.data import DataLoader, IterableDataset, default_collate

Batch = dict[str, torch.Tensor]
SAMPLES = 40
BATCH = 4


class Cursor:
    """Batches in order, round and round. Lightning saves the position of a loader that has a state."""

    def __init__(self) -> None:
        self.samples = tiny_job.rows(SAMPLES)
        self.position = 0

    def __len__(self) -> int:
        return SAMPLES // BATCH

    def __iter__(self) -> Iterator[Batch]:
        for start in range(self.position, SAMPLES, BATCH):
            self.position = (start + BATCH) % SAMPLES
            yield default_collate(self.samples[start : start + BATCH])

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.position = state["position"]


class Reshuffled(pl.Callback):
    """A batch sampler with a new order for every iterator. Being a callback gets its generator saved."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(1)

    def __len__(self) -> int:
        return SAMPLES // BATCH

    def __iter__(self) -> Iterator[list[int]]:
        return iter(torch.randperm(SAMPLES, generator=self.generator).view(-1, BATCH).tolist())

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.generator.set_state(state["generator"])


class Unsized(IterableDataset):
    def __iter__(self) -> Iterator[Batch]:
        return iter(tiny_job.rows(SAMPLES + 8)[SAMPLES:])


class Regressor(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = tiny_job.network()

    def training_step(self, batch: Batch, index: int) -> torch.Tensor:
        return tiny_job.loss_of(self.network, batch)

    def validation_step(self, batch: Batch, index: int) -> None:
        self.log("validation_loss", tiny_job.loss_of(self.network, batch), batch_size=BATCH)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class DecayByHand(Regressor):
    def on_train_batch_start(self, batch: Batch, index: int) -> None:
        for group in self.optimizers().param_groups:
            group["lr"] = 0.01 * 0.95**self.global_step


class SlowSteps(pl.Callback):
    def on_train_batch_start(self, *args: Any) -> None:
        time.sleep(0.02)


class SlowSaves(TorchCheckpointIO):
    """With SlowSteps, a save outlasts a few steps, as that of a large model does."""

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        time.sleep(0.1)
        super().save_checkpoint(*args, **kwargs)


def newest_whole(folder: Path) -> Path | None:
    """A checkpoint is a zip file, and one that was cut short lacks the index at its end."""
    whole = filter(zipfile.is_zipfile, folder.glob("checkpoint-*.ckpt"))
    return max(whole, key=lambda path: int(path.stem.split("-")[1]), default=None)


def main() -> None:
    parser = tiny_job.arguments(__doc__)
    parser.add_argument("--loader", choices=["plain", "cursor", "reshuffled"], default="plain")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, help="in steps; without it, after every epoch")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--validate", action="store_true", help="on a dataset that has no length")
    parser.add_argument("--decay-by-hand", action="store_true", help="set the learning rate in a hook")
    parser.add_argument("--rich", action="store_true", help="show the Rich progress bar")
    parser.add_argument("--background", action="store_true", help="save with AsyncCheckpointIO")
    parser.add_argument("--one-file", action="store_true", help="keep only latest.ckpt, and trust it")
    options = parser.parse_args()

    saving = ModelCheckpoint(
        options.folder,
        filename="latest" if options.one_file else "checkpoint-{step}",
        auto_insert_metric_name=False,
        save_top_k=-1,
        every_n_train_steps=options.save_every,
        **({"enable_version_counter": False} if options.one_file else {}),
    )
    callbacks: list[pl.Callback] = [saving]
    loader: Any = DataLoader(tiny_job.rows(SAMPLES), BATCH)
    if options.loader == "cursor":
        loader = Cursor()
    elif options.loader == "reshuffled":
        loader = DataLoader(tiny_job.rows(SAMPLES), batch_sampler=Reshuffled())
        callbacks.append(loader.batch_sampler)
    if options.rich:
        callbacks.append(RichProgressBar())
    if options.background:
        callbacks.append(SlowSteps())
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=options.epochs,
        accumulate_grad_batches=options.accumulate,
        callbacks=callbacks,
        plugins=[AsyncCheckpointIO(SlowSaves())] if options.background else None,
        logger=False,
        enable_progress_bar=options.rich,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        limit_val_batches=None if options.validate else 0,
    )
    checkpoint = next(options.folder.glob("latest.ckpt"), None) or newest_whole(options.folder)
    trainer.fit(
        DecayByHand() if options.decay_by_hand else Regressor(),
        loader,
        DataLoader(Unsized(), BATCH) if options.validate else None,
        ckpt_path=str(checkpoint) if checkpoint else None,
    )
    print(f"finished at step {trainer.global_step}")


if __name__ == "__main__":
    main()
