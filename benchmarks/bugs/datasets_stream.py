"""A loop over an IterableDataset of datasets, which keeps its own position."""

from collections.abc import Iterator
from typing import Any

import tiny_job
import torch
from datasets import Dataset, IterableDataset


def main() -> None:
    parser = tiny_job.arguments(__doc__)
    parser.add_argument("--through", choices=["map", "filter", "arrow"], help="a stage after the source")
    parser.add_argument("--generated", action="store_true", help="read a generator, not Arrow tables")
    parser.add_argument("--samples", type=int, default=44)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()

    samples = [
        {name: value.tolist() for name, value in row.items()} for row in tiny_job.rows(options.samples)
    ]
    if options.generated:
        stream = IterableDataset.from_generator(lambda: iter(samples))
    else:
        stream = Dataset.from_list(samples).to_iterable_dataset(num_shards=2)
    if options.through == "map":
        stream = stream.map(lambda row: {"y": [row["y"][0] / 2]})
    elif options.through == "filter":
        stream = stream.filter(lambda row: abs(row["y"][0]) < 10)
    elif options.through == "arrow":
        stream = stream.with_format("arrow")

    def batches(epoch: int) -> Iterator[dict[str, torch.Tensor]]:
        stream.set_epoch(epoch)
        pending: list[dict[str, Any]] = []
        for row in stream:
            pending.append(row.to_pylist()[0] if options.through == "arrow" else row)
            if len(pending) == 4:
                yield {name: torch.tensor([sample[name] for sample in pending]) for name in ("x", "y")}
                pending = []

    tiny_job.train(options.folder, stream, batches, epochs=options.epochs, save_every=4)


if __name__ == "__main__":
    main()
