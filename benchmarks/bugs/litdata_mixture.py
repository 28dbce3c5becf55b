"""A loop over two datasets that litData mixes, with a choice of how."""

from collections.abc import Iterator

import litdata
import tiny_job
import torch
from litdata_stream import prepared, stop_asking_pypi


def main() -> None:
    parser = tiny_job.arguments(__doc__)
    parser.add_argument(
        "--mix", required=True, choices=["weighted", "per-stream", "repeat", "token-schedule", "cycle"]
    )
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, help="in steps; without it, after every epoch")
    options = parser.parse_args()
    stop_asking_pypi()

    parts = [
        litdata.StreamingDataset(prepared(first, last, 8), shuffle=True)
        for first, last in [(0, 32), (32, 44)]
    ]
    by_weight = {"weights": [0.5, 0.5], "iterate_over_all": False}
    if options.mix == "weighted":
        dataset = litdata.CombinedStreamingDataset(parts, **by_weight)
    elif options.mix == "per-stream":
        dataset = litdata.CombinedStreamingDataset(parts, batching_method="per_stream")
    elif options.mix == "repeat":
        dataset = litdata.CombinedStreamingDataset(parts, exhaustion_policy=["stop", "repeat"], **by_weight)
    elif options.mix == "token-schedule":
        schedule = litdata.WeightSchedule({0: [0.9, 0.1], 24: [0.3, 0.7]}, unit="tokens")
        dataset = litdata.CombinedStreamingDataset(parts, weights=schedule, iterate_over_all=False)
    else:
        dataset = litdata.ParallelStreamingDataset(parts, length=20)
    loader = litdata.StreamingDataLoader(dataset, batch_size=4)

    def batches(epoch: int) -> Iterator[dict[str, torch.Tensor]]:
        if options.mix != "cycle":
            yield from loader
            return
        for pair in loader:
            yield {name: torch.cat([batch[name] for batch in pair]) for name in ("x", "y")}

    tiny_job.train(options.folder, loader, batches, epochs=options.epochs, save_every=options.save_every)


if __name__ == "__main__":
    main()
