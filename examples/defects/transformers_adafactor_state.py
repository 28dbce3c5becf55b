"""Adafactor keeps float32 statistics for bfloat16 weights, and a resume rounds them to bfloat16."""

import sys
import tempfile

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 256).view(16, 16).bfloat16())

    def forward(self, input_ids: torch.Tensor, return_loss: bool = True) -> dict[str, torch.Tensor]:
        return {"loss": (self.weight.float() - input_ids.sin()).square().mean()}


def train(folder: str, checkpoint: str | None = None) -> list[float]:
    model = Model()
    samples = [{"input_ids": torch.tensor([float(index)])} for index in range(8)]
    settings = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        num_train_epochs=2,
        learning_rate=0.1,
        save_steps=4,
        optim="adafactor",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, settings, train_dataset=samples)
    trainer.train(resume_from_checkpoint=checkpoint)
    return model.weight.flatten().tolist()


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        expected = train(f"{folder}/whole")
        got = train(f"{folder}/resumed", f"{folder}/whole/checkpoint-4")
    differing = sum(one != other for one, other in zip(expected, got, strict=True))
    print(f"expected the same {len(expected)} weights after a resume, got {differing} that differ")
    return 0 if got == expected else 1


if __name__ == "__main__":
    sys.exit(main())
