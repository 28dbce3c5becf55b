"""A Loader that has resumed from an epoch's end goes on saving that same position."""

import sys
from typing import Any

from torchdata.nodes import IterableWrapper, Loader


def build(state: dict[str, Any] | None = None) -> Loader[int]:
    loader = Loader(IterableWrapper(range(8)))
    if state:
        loader.load_state_dict(state)
    return loader


def main() -> int:
    loader = build()
    list(loader)

    resumed = build(loader.state_dict())
    second_epoch = iter(resumed)
    for _ in range(3):
        next(second_epoch)
    state = resumed.state_dict()
    expected = list(second_epoch)
    got = list(build(state))
    print(f"expected: {expected}")
    print(f"got:      {got}")
    return int(got != expected)


if __name__ == "__main__":
    sys.exit(main())
