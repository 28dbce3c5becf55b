"""A job on the Trainer of transformers."""

import json
from pathlib import Path
from typing import Any

import tiny_job
import torch
from torch import nn
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments


class Regressor(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.network = tiny_job.network(dropout)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": tiny_job.loss_of(self.network, {"x": x, "y": y})}


class MarkComplete(TrainerCallback):
    """The Trainer writes a checkpoint in place, so its folder alone does not show that it is whole."""

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        tiny_job.mark_complete(Path(args.output_dir) / f"checkpoint-{state.global_step}")


def stopped_early(checkpoint: Path) -> bool:
    state = json.loads((checkpoint / "trainer_state.json").read_text())
    return state["stateful_callbacks"]["TrainerControl"]["args"]["should_training_stop"]


def main() -> None:
    parser = tiny_job.arguments(__doc__)
    parser.add_argument("--samples", type=int, default=40)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=4)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--in-order", action="store_true", help="do not shuffle")
    parser.add_argument("--patience", type=int, help="stop after this many evaluations with little gain")
    options = parser.parse_args()

    class Job(Trainer):
        def _get_train_sampler(self, *args: Any) -> Any:
            if options.in_order:
                return torch.utils.data.SequentialSampler(self.train_dataset)
            return super()._get_train_sampler(*args)

    callbacks = [MarkComplete()]
    stopping: dict[str, Any] = {}
    if options.patience:
        callbacks.append(EarlyStoppingCallback(options.patience, early_stopping_threshold=1.0))
        stopping = {
            "eval_strategy": "steps",
            "eval_steps": options.save_every,
            "metric_for_best_model": "loss",
            "load_best_model_at_end": True,
            "restore_callback_states_from_checkpoint": True,
        }
    settings = TrainingArguments(
        output_dir=str(options.folder),
        num_train_epochs=options.epochs,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=options.accumulate,
        learning_rate=0.01,
        optim="adamw_torch",
        save_steps=options.save_every,
        label_names=["y"],
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **stopping,
    )
    samples = tiny_job.rows(options.samples + 8)
    trainer = Job(
        model=Regressor(options.dropout),
        args=settings,
        train_dataset=samples[:-8],
        eval_dataset=samples[-8:],
        callbacks=callbacks,
    )
    checkpoint = tiny_job.newest_complete(options.folder)
    if options.patience and checkpoint and stopped_early(checkpoint):
        print(f"finished at step {tiny_job.step_of(checkpoint)}")
        return
    trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    print(f"finished at step {trainer.state.global_step}")


if __name__ == "__main__":
    main()
