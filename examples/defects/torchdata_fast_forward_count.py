"""A StatefulDataLoader counts the batches that it reads past twice, so a second resume skips samples."""

import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader


class Numbers(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        return iter(range(12))


def run(state: dict[str, Any], steps: int) -> tuple[list[int], dict[str, Any]]:
    loader = StatefulDataLoader(Numbers(), num_workers=0)
    loader.load_state_dict(state)
    seen = [int(batch) for _, batch in zip(range(steps), loader, strict=False)]
    return seen, loader.state_dict()


def main() -> int:
    expected, _ = run({}, 9)
    first, state = run({}, 3)
    second, state = run(state, 3)
    third, _ = run(state, 3)
    got = first + second + third
    print(f"expected: {expected}")
    print(f"got:      {got}")
    return int(got != expected)


if __name__ == "__main__":
    sys.exit(main())
