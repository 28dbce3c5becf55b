"""A job on the Trainer of PyTorch Lightning that uses one of its optional features, and exports its model."""

from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
import tiny_job
from lightning_loop import BATCH, SAMPLES, Batch, Cursor, Regressor, newest_whole
from pytorch_lightning.callbacks import EMAWeightAveraging, GradientAccumulationScheduler, ModelCheckpoint
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

EPOCHS = 4
FEATURES = ["accumulation-schedule", "averaging", "max-steps", "plateau", "stateful", "stream"]


class Stream(Cursor):
    """Each epoch goes on in a long stream where the one before it ended."""

    def __init__(self) -> None:
        super().__init__()
        self.samples = tiny_job.rows(SAMPLES * EPOCHS)

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(len(self)):
            self.position += BATCH
            yield default_collate(self.samples[self.position - BATCH : self.position])


class Plateau(Regressor):
    def configure_optimizers(self) -> Any:
        optimizer = super().configure_optimizers()
        # With this threshold only the first validation counts as a gain.
        scheduler = ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.99)
        schedule = {"scheduler": scheduler, "monitor": "validation_loss"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


class HalvedEachEpoch(Regressor):
    def configure_optimizers(self) -> Any:
        optimizer = super().configure_optimizers()
        return [optimizer], [StepLR(optimizer, 1, 0.5)]


def main() -> None:
    parser = tiny_job.arguments(__doc__)
    parser.add_argument("feature", choices=FEATURES)
    parser.add_argument("--save-every", type=int, help="in steps; without it, after every epoch")
    options = parser.parse_args()

    saving = ModelCheckpoint(
        options.folder,
        filename="checkpoint-{step}",
        auto_insert_metric_name=False,
        save_top_k=-1,
        every_n_train_steps=options.save_every,
    )
    callbacks: list[pl.Callback] = [saving]
    samples = tiny_job.rows(SAMPLES)
    loader: Any = Cursor() if options.save_every else DataLoader(samples, BATCH)
    model = {"plateau": Plateau, "max-steps": HalvedEachEpoch}.get(options.feature, Regressor)()
    if options.feature == "accumulation-schedule":
        callbacks.append(GradientAccumulationScheduler({0: 2}))
    elif options.feature == "averaging":
        callbacks.append(EMAWeightAveraging(decay=0.9))
    elif options.feature == "stateful":
        loader = StatefulDataLoader(samples, BATCH)
    elif options.feature == "stream":
        loader = Stream()
    trainer = pl.Trainer(
        accelerator="cpu",
        callbacks=callbacks,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        limit_val_batches=None if options.feature == "plateau" else 0,
        **({"max_steps": 40} if options.feature == "max-steps" else {"max_epochs": EPOCHS}),
    )
    checkpoint = newest_whole(options.folder)
    validation = DataLoader(samples[:8], BATCH) if options.feature == "plateau" else None
    trainer.fit(model, loader, validation, ckpt_path=str(checkpoint) if checkpoint else None)
    tiny_job.save(model.state_dict(), options.folder.parent / "export")
    print(f"finished at step {trainer.global_step}")


if __name__ == "__main__":
    main()
