"""A job on the Trainer of transformers that uses one of its optional features."""

from typing import Any

import tiny_job
import torch
from torch import nn
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments
from transformers_trainer import MarkComplete, stopped_early

SAMPLES = 40
FEATURES: dict[str, dict[str, Any]] = {
    "adafactor-bf16": {"optim": "adafactor"},
    "group-by-length": {"train_sampling_strategy": "group_by_length"},
    "max-steps": {"max_steps": 25, "lr_scheduler_type": "constant"},
    "eval-on-start": {
        "eval_on_start": True,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "metric_for_best_model": "loss",
        "restore_callback_states_from_checkpoint": True,
    },
    # With this threshold only the first evaluation counts as a gain.
    "epoch-plateau": {
        "save_steps": 5,
        "eval_strategy": "epoch",
        "metric_for_best_model": "loss",
        "lr_scheduler_type": "reduce_lr_on_plateau",
        "lr_scheduler_kwargs": {"patience": 0, "factor": 0.5, "threshold": 0.99},
    },
}


class Regressor(nn.Module):
    """The input is named as a tokenizer names it, since that is where the Trainer looks for lengths."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.network = tiny_job.network().to(dtype)

    def forward(self, input_ids: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": nn.functional.mse_loss(self.network(input_ids.to(self.dtype)).float(), y)}


def main() -> None:
    parser = tiny_job.arguments(__doc__)
    parser.add_argument("feature", choices=FEATURES)
    options = parser.parse_args()

    stopping = options.feature == "eval-on-start"
    settings = TrainingArguments(
        output_dir=str(options.folder),
        num_train_epochs=3,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        label_names=["y"],
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **{"optim": "adamw_torch", "save_steps": 4, **FEATURES[options.feature]},
    )
    samples = [{"input_ids": row["x"], "y": row["y"]} for row in tiny_job.rows(SAMPLES + 8)]
    trainer = Trainer(
        model=Regressor(torch.bfloat16 if options.feature == "adafactor-bf16" else torch.float32),
        args=settings,
        train_dataset=samples[:SAMPLES],
        eval_dataset=samples[SAMPLES:],
        callbacks=[MarkComplete(), *([EarlyStoppingCallback(5, 1.0)] if stopping else [])],
    )
    checkpoint = tiny_job.newest_complete(options.folder)
    if stopping and checkpoint and stopped_early(checkpoint):
        print(f"finished at step {tiny_job.step_of(checkpoint)}")
        return
    trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    print(f"finished at step {trainer.state.global_step}")


if __name__ == "__main__":
    main()
