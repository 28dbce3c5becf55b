"""A loop over TorchTitan's text dataset, streamed from a corpus that is shorter than the run."""

import itertools
from collections.abc import Iterator
from typing import Any

import tiny_job
import torch
from datasets import Dataset
from torchtitan.hf_datasets import DatasetConfig
from torchtitan.hf_datasets.text_datasets import DATASETS, HuggingFaceTextDataset

STEPS = 30
SAVE_EVERY = 4
LENGTH = 16
VOCABULARY = 128


class Bytes:
    def encode(self, text: str, **marks: Any) -> list[int]:
        return list(text.encode())


def corpus(path: str) -> Any:
    """Documents shorter than a sequence, so that no whole sequence ever waits in the dataset's buffer."""
    return Dataset.from_list(
        [{"text": f"{n} is {n:x}, {n * n}."} for n in range(30, 84)]
    ).to_iterable_dataset()


def main() -> None:
    folder = tiny_job.arguments(__doc__).parse_args().folder
    DATASETS["sums"] = DatasetConfig(path="sums", loader=corpus, sample_processor=lambda row: row["text"])
    text = HuggingFaceTextDataset("sums", None, Bytes(), seq_len=LENGTH, infinite=True)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 8), torch.nn.Linear(8, VOCABULARY))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "data": text}
    done = 0
    if state := tiny_job.load(folder):
        done = state["step"]
        for name, part in parts.items():
            part.load_state_dict(state[name])

    sequences: Iterator[Any] = iter(text)
    for step in range(done + 1, STEPS + 1):
        inputs, labels = torch.utils.data.default_collate(list(itertools.islice(sequences, 4)))
        torch.nn.functional.cross_entropy(model(inputs["input"]).flatten(0, 1), labels.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0 or step == STEPS:
            tiny_job.save({"step": step, **{name: part.state_dict() for name, part in parts.items()}}, folder)
    print(f"finished at step {STEPS}")


if __name__ == "__main__":
    main()
