"""A cycling ParallelStreamingDataset that resumes from an epoch's end goes on in another shuffle."""

import copy
import sys
import tempfile
from pathlib import Path

from litdata import ParallelStreamingDataset, StreamingDataLoader, StreamingDataset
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
    parts = [StreamingDataset(folder, shuffle=True) for folder in folders]
    dataset = ParallelStreamingDataset(parts, length=8)
    return StreamingDataLoader(dataset, batch_size=2)


def main() -> int:
    with tempfile.TemporaryDirectory() as root:
        folders = [write(Path(root, "a"), range(6)), write(Path(root, "b"), range(100, 106))]
        loader = build(folders)
        list(loader)
        state = copy.deepcopy(loader.state_dict())
        expected = [first.tolist() for first, _ in loader]

        resumed = build(folders)
        resumed.load_state_dict(state)
        got = [first.tolist() for first, _ in resumed]
    print(f"expected: {expected}")
    print(f"got:      {got}")
    return int(got != expected)


if __name__ == "__main__":
    sys.exit(main())
