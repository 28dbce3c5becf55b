"""A CombinedStreamingDataset that takes each batch from one dataset resumes in another order."""

import copy
import sys
import tempfile
from pathlib import Path

from litdata import CombinedStreamingDataset, StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache


def write(folder: Path, numbers: range) -> str:
    folder.mkdir()
    cache = Cache(str(folder), chunk_size=4)
    for index, number in enumerate(numbers):
        cache[index] = number
    cache.done()
    cache.merge()
    return str(folder)


def build(folders: list[str]) -> StreamingDataLoader:
    parts = [StreamingDataset(folder) for folder in folders]
    dataset = CombinedStreamingDataset(parts, seed=1, batching_method="per_stream")
    return StreamingDataLoader(dataset, batch_size=4)


def main() -> int:
    with tempfile.TemporaryDirectory() as root:
        folders = [write(Path(root, "a"), range(12)), write(Path(root, "b"), range(100, 112))]
        loader = build(folders)
        batches = iter(loader)
        print(f"read before the checkpoint: {[next(batches).tolist() for _ in range(1)]}")
        state = copy.deepcopy(loader.state_dict())
        expected = [batch.tolist() for batch in batches]

        resumed = build(folders)
        resumed.load_state_dict(state)
        got = [batch.tolist() for batch in resumed]
    print(f"expected: {expected}")
    print(f"got:      {got}")
    return int(got != expected)


if __name__ == "__main__":
    sys.exit(main())
