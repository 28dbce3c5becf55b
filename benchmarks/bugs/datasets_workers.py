"""A loop over an IterableDataset of datasets, read by the workers of a StatefulDataLoader."""

from collections.abc import Iterator

import tiny_job
import torch
from datasets import Dataset
from torchdata.stateful_dataloader import StatefulDataLoader


def main() -> None:
    parser = tiny_job.arguments(__doc__)
    parser.add_argument("--save-every", type=int, default=1, help="in steps")
    options = parser.parse_args()

    samples = [{name: value.tolist() for name, value in row.items()} for row in tiny_job.rows(48)]
    stream = Dataset.from_list(samples).to_iterable_dataset(num_shards=2).with_format("torch")
    loader = StatefulDataLoader(stream, batch_size=4, num_workers=2)

    def batches(epoch: int) -> Iterator[dict[str, torch.Tensor]]:
        stream.set_epoch(epoch)
        yield from loader

    tiny_job.train(options.folder, loader, batches, epochs=2, save_every=options.save_every)


if __name__ == "__main__":
    main()
