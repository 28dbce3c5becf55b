"""A loop over one of torchdata's loaders, with a choice of what decides the order of the samples."""

from collections.abc import Iterator
from typing import Any

import tiny_job
import torch
from torch.utils.data import DistributedSampler, IterableDataset, default_collate
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler

ROWS = tiny_job.rows(44)


class Stream(IterableDataset[dict[str, torch.Tensor]]):
    """Has no state of its own, so the loader finds its place by reading up to it."""

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        return iter(ROWS)


def through_nodes(sampler: Any) -> Any:
    rows = nodes.Mapper(nodes.SamplerWrapper(sampler), ROWS.__getitem__)
    return nodes.Loader(nodes.Mapper(nodes.Batcher(rows, 4), default_collate))


def main() -> None:
    parser = tiny_job.arguments(__doc__)
    parser.add_argument(
        "--order",
        required=True,
        choices=["generator", "distributed", "stream", "nodes-random", "nodes-distributed"],
    )
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, help="in steps; without it, after every epoch")
    options = parser.parse_args()

    generator = torch.Generator().manual_seed(1)
    if options.order == "generator":
        loader = StatefulDataLoader(ROWS, batch_size=4, shuffle=True, generator=generator)
    elif options.order == "distributed":
        loader = StatefulDataLoader(ROWS, batch_size=4, sampler=StatefulDistributedSampler(ROWS, 1, 0))
    elif options.order == "stream":
        loader = StatefulDataLoader(Stream(), batch_size=4)
    elif options.order == "nodes-random":
        loader = through_nodes(RandomSampler(ROWS, generator=generator))
    else:
        loader = through_nodes(DistributedSampler(ROWS, 1, 0))

    def batches(epoch: int) -> Iterator[dict[str, torch.Tensor]]:
        if options.order == "distributed":
            loader.sampler.set_epoch(epoch)
        yield from loader

    tiny_job.train(options.folder, loader, batches, epochs=options.epochs, save_every=options.save_every)


if __name__ == "__main__":
    main()
