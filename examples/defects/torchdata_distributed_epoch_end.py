"""With a StatefulDistributedSampler, the epoch that follows a checkpoint at an epoch's end is empty."""

import sys

from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler


def build() -> StatefulDataLoader[int]:
    sampler = StatefulDistributedSampler(range(8), num_replicas=1, rank=0)
    return StatefulDataLoader(range(8), batch_size=2, sampler=sampler)


def epoch(loader: StatefulDataLoader[int], number: int) -> list[list[int]]:
    loader.sampler.set_epoch(number)
    return [batch.tolist() for batch in loader]


def main() -> int:
    loader = build()
    epoch(loader, 0)
    state = loader.state_dict()
    expected = epoch(loader, 1)

    resumed = build()
    resumed.load_state_dict(state)
    got = epoch(resumed, 1)
    print(f"expected: {expected}")
    print(f"got:      {got}")
    return int(got != expected)


if __name__ == "__main__":
    sys.exit(main())
