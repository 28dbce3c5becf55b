"""A loop over a StatefulDataLoader of torchdata, saved after every epoch."""

import tiny_job
from torchdata.stateful_dataloader import StatefulDataLoader


def main() -> None:
    options = tiny_job.arguments(__doc__).parse_args()
    loader = StatefulDataLoader(tiny_job.rows(24), batch_size=4)
    tiny_job.train(options.folder, loader, lambda epoch: loader, epochs=5, save_every=None)


if __name__ == "__main__":
    main()
