"""With group_by_length, a resume within a later epoch repeats some of its samples and leaves out others."""

import sys
import tempfile

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen: list[int] = []

    def forward(self, input_ids: torch.Tensor, return_loss: bool = True) -> dict[str, torch.Tensor]:
        self.seen.append(int(input_ids))
        return {"loss": (self.weight - input_ids).square().mean()}


def train(folder: str, checkpoint: str | None = None) -> list[int]:
    model = Model()
    samples = [{"input_ids": torch.tensor([float(index)])} for index in range(8)]
    settings = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        num_train_epochs=2,
        save_steps=4,
        train_sampling_strategy="group_by_length",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, settings, train_dataset=samples)
    trainer.train(resume_from_checkpoint=checkpoint)
    return model.seen


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        expected = sorted(train(f"{folder}/whole")[12:])
        got = sorted(train(f"{folder}/resumed", f"{folder}/whole/checkpoint-12"))
    print(f"rest of the second epoch, uninterrupted: {expected}")
    print(f"rest of the second epoch, resumed:       {got}")
    return 0 if got == expected else 1


if __name__ == "__main__":
    sys.exit(main())
