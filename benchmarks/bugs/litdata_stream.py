"""A loop over a StreamingDataLoader of litData, which keeps its own position."""

import importlib
import importlib.util
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import litdata
import tiny_job
import torch
from filelock import FileLock
from litdata.streaming import Cache


def stop_asking_pypi() -> None:
    """Some releases look for a newer one at every start, and not all of those have a setting against it."""
    if importlib.util.find_spec("litdata.helpers"):
        importlib.import_module("litdata.helpers")._get_newer_version = lambda current: None


def prepared(first: int, last: int, chunk: int) -> str:
    """Write the samples once. A saved position names their folder, so every start needs the same one."""
    folder = Path(tempfile.gettempdir()) / f"litdata-{version('litdata')}-rows-{first}-{last}-{chunk}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            partial = Path(f"{folder}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            cache = Cache(str(partial), chunk_size=chunk)
            for index, row in enumerate(tiny_job.rows(last)[first:]):
                cache[index] = row
            cache.done()
            cache.merge()
            partial.rename(folder)
    return str(folder)


def main() -> None:
    parser = tiny_job.arguments(__doc__)
    parser.add_argument("--mix", choices=["combined", "parallel"], help="read two datasets in this way")
    parser.add_argument("--samples", type=int, default=44, help="in each dataset")
    parser.add_argument("--chunk", type=int, default=8)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, help="in steps; without it, after every epoch")
    parser.add_argument("--shuffle", action="store_true")
    options = parser.parse_args()
    stop_asking_pypi()

    def part(number: int) -> Any:
        folder = prepared(number * options.samples, (number + 1) * options.samples, options.chunk)
        return litdata.StreamingDataset(folder, shuffle=options.shuffle)

    if options.mix == "combined":
        dataset = litdata.CombinedStreamingDataset([part(0), part(1)], seed=1)
    elif options.mix == "parallel":
        dataset = litdata.ParallelStreamingDataset([part(0), part(1)], length=float("inf"), resume=True)
    else:
        dataset = part(0)
    loader = litdata.StreamingDataLoader(dataset, batch_size=4, num_workers=options.workers)

    def batches(epoch: int) -> Iterator[dict[str, torch.Tensor]]:
        if options.mix != "parallel":
            yield from loader
            return
        # The pairs never run out, so an epoch is a fixed number of steps.
        for pair in itertools.islice(loader, 5):
            yield {name: torch.cat([batch[name] for batch in pair]) for name in ("x", "y")}

    tiny_job.train(options.folder, loader, batches, epochs=options.epochs, save_every=options.save_every)


if __name__ == "__main__":
    main()
