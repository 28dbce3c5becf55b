"""A job that max_steps has ended in mid-epoch makes one more update each time that it is started."""

import sys
import tempfile

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": (self.weight - input_ids).square().mean()}


def train(folder: str, checkpoint: str | None = None) -> tuple[int, float]:
    model = Model()
    samples = [{"input_ids": torch.tensor([float(index)])} for index in range(8)]
    settings = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        max_steps=5,
        lr_scheduler_type="constant",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, settings, train_dataset=samples)
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer.state.global_step, model.weight.item()


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        expected = train(f"{folder}/whole")
        got = train(f"{folder}/resumed", f"{folder}/whole/checkpoint-5")
    print(f"last step and weight, uninterrupted: {expected}")
    print(f"last step and weight, resumed:       {got}")
    return 0 if got == expected else 1


if __name__ == "__main__":
    sys.exit(main())
