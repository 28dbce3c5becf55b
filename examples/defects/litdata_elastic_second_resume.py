"""After a resume with another number of workers, a second resume repeats samples."""

import copy
import itertools
import sys
import tempfile
from typing import Any

from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache


def run(folder: str, state: dict[str, Any], workers: int, steps: int) -> tuple[list[int], dict[str, Any]]:
    loader = StreamingDataLoader(StreamingDataset(folder), batch_size=2, num_workers=workers)
    if state:
        loader.load_state_dict(state)
    seen = [number for batch in itertools.islice(loader, steps) for number in batch.tolist()]
    return seen, copy.deepcopy(loader.state_dict())


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        cache = Cache(folder, chunk_size=4)
        for number in range(24):
            cache[number] = number
        cache.done()
        cache.merge()

        first, state = run(folder, {}, workers=2, steps=4)
        second, state = run(folder, state, workers=1, steps=2)
        third, _ = run(folder, state, workers=1, steps=12)
    expected, got = list(range(24)), sorted(first + second + third)
    print(f"expected: {expected}")
    print(f"got:      {got}")
    return int(got != expected)


if __name__ == "__main__":
    sys.exit(main())
