"""A resume from a step's checkpoint at an epoch's end leaves out that epoch's evaluation."""

import sys
import tempfile

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, input_ids: torch.Tensor, return_loss: bool = True) -> dict[str, torch.Tensor]:
        if not self.training:
            return {"loss": torch.tensor(1.0)}
        return {"loss": (self.weight - input_ids).square().mean()}


def train(folder: str, checkpoint: str | None = None) -> float:
    model = Model()
    samples = [{"input_ids": torch.tensor([float(index)])} for index in range(4)]
    settings = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        num_train_epochs=4,
        learning_rate=0.1,
        save_strategy="epoch" if "--workaround" in sys.argv else "steps",
        save_steps=4,
        eval_strategy="epoch",
        metric_for_best_model="loss",
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs={"patience": 0, "factor": 0.5},
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, settings, train_dataset=samples, eval_dataset=samples)
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer.optimizer.param_groups[0]["lr"]


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        expected = train(f"{folder}/whole")
        got = train(f"{folder}/resumed", f"{folder}/whole/checkpoint-8")
    print(f"last learning rate, uninterrupted: {expected}")
    print(f"last learning rate, resumed:       {got}")
    return 0 if got == expected else 1


if __name__ == "__main__":
    sys.exit(main())
