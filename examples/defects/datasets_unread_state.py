"""A stream forgets a loaded position until it is read, so a worker that was not yet asked starts again."""

import sys
from typing import Any

from datasets import Dataset
from torchdata.stateful_dataloader import StatefulDataLoader


def run(state: dict[str, Any], steps: int) -> tuple[list[int], dict[str, Any]]:
    stream = Dataset.from_dict({"id": range(12)}).to_iterable_dataset(num_shards=2)
    loader = StatefulDataLoader(stream, num_workers=2)
    loader.load_state_dict(state)
    seen = [int(batch["id"]) for _, batch in zip(range(steps), loader, strict=False)]
    return seen, loader.state_dict()


def main() -> int:
    expected, _ = run({}, 12)
    first, state = run({}, 6)
    second, state = run(state, 1)
    third, _ = run(state, 5)
    got = first + second + third
    print(f"expected: {expected}")
    print(f"got:      {got}")
    return int(got != expected)


if __name__ == "__main__":
    sys.exit(main())
