"""With eval_on_start, each resume uses up one evaluation of EarlyStoppingCallback's patience."""

import sys
import tempfile

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, input_ids: torch.Tensor, return_loss: bool = True) -> dict[str, torch.Tensor]:
        if not self.training:
            return {"loss": torch.tensor(1.0)}
        return {"loss": (self.weight - input_ids).square().mean()}


def train(folder: str, checkpoint: str | None = None) -> int:
    model = Model()
    samples = [{"input_ids": torch.tensor([float(index)])} for index in range(8)]
    settings = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        save_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        eval_on_start=not (checkpoint and "--workaround" in sys.argv),
        metric_for_best_model="loss",
        restore_callback_states_from_checkpoint=True,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(
        model, settings, train_dataset=samples, eval_dataset=samples, callbacks=[EarlyStoppingCallback(4)]
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer.state.global_step


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        expected = train(f"{folder}/whole")
        got = train(f"{folder}/resumed", f"{folder}/whole/checkpoint-4")
    print(f"last step, uninterrupted: {expected}")
    print(f"last step, resumed:       {got}")
    return 0 if got == expected else 1


if __name__ == "__main__":
    sys.exit(main())
