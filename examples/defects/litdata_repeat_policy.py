"""A CombinedStreamingDataset cannot resume once a dataset with the repeat policy has started again."""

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
    dataset = CombinedStreamingDataset(
        parts, weights=[0.5, 0.5], iterate_over_all=False, exhaustion_policy=["stop", "repeat"]
    )
    return StreamingDataLoader(dataset, batch_size=2)


def main() -> int:
    with tempfile.TemporaryDirectory() as root:
        folders = [write(Path(root, "a"), range(12)), write(Path(root, "b"), range(100, 104))]
        loader = build(folders)
        batches = iter(loader)
        print(f"read before the checkpoint: {[next(batches).tolist() for _ in range(6)]}")
        state = copy.deepcopy(loader.state_dict())
        expected = [batch.tolist() for batch in batches]

        resumed = build(folders)
        resumed.load_state_dict(state)
        got: list[list[int]] | str
        try:
            got = [batch.tolist() for batch in resumed]
        except ValueError as error:
            got = repr(error)
    print(f"expected: {expected}")
    print(f"got:      {got}")
    return int(got != expected)


if __name__ == "__main__":
    sys.exit(main())
