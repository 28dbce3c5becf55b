"""A shuffled StatefulDataLoader with a generator has another order in the epochs after the resumed one."""

import sys

import torch
from torchdata.stateful_dataloader import StatefulDataLoader


def build() -> StatefulDataLoader[int]:
    generator = torch.Generator().manual_seed(1)
    return StatefulDataLoader(range(8), batch_size=2, shuffle=True, generator=generator)


def main() -> int:
    loader = build()
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    expected = [[batch.tolist() for batch in epoch] for epoch in (batches, loader)]

    resumed = build()
    resumed.load_state_dict(state)
    got = [[batch.tolist() for batch in resumed] for _ in range(2)]
    print(f"expected: {expected}")
    print(f"got:      {got}")
    return int(got != expected)


if __name__ == "__main__":
    sys.exit(main())
