"""A loop on Accelerate, saved with save_state and resumed with load_state."""

import tiny_job
import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration
from torch import nn
from torch.utils.data import DataLoader


def tied_network() -> nn.Sequential:
    torch.manual_seed(0)
    first, second = (nn.Linear(tiny_job.WIDTH, tiny_job.WIDTH) for _ in range(2))
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), nn.Linear(tiny_job.WIDTH, 1))


def main() -> None:
    parser = tiny_job.arguments(__doc__)
    parser.add_argument("--samples", type=int, default=40)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=4, help="in batches")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--shuffle", action="store_true")
    parser.add_argument("--tied", action="store_true", help="two layers share a weight")
    parser.add_argument("--stateful", action="store_true", help="the loader saves its own position")
    options = parser.parse_args()

    loading = {"use_stateful_dataloader": True} if options.stateful else {}
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=options.accumulate,
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=options.shuffle, **loading),
    )
    model = tied_network() if options.tied else tiny_job.network(options.dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    # With a generator of its own, starting the loader takes nothing from the one that dropout uses.
    generator = None if options.shuffle else torch.Generator()
    loader = DataLoader(tiny_job.rows(options.samples), 4, shuffle=options.shuffle, generator=generator)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    done = 0
    if checkpoint := tiny_job.newest_complete(options.folder):
        accelerator.load_state(str(checkpoint))
        done = tiny_job.step_of(checkpoint)
    total = options.epochs * len(loader)
    first_epoch, skip = divmod(done, len(loader))
    for epoch in range(first_epoch, options.epochs):
        loader.set_epoch(epoch)
        batches = loader
        if epoch == first_epoch and skip and not options.stateful:
            batches = accelerator.skip_first_batches(loader, skip)
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(tiny_job.loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()
            done += 1
            if done % options.save_every == 0 or done == total:
                checkpoint = options.folder / f"checkpoint-{done}"
                accelerator.save_state(str(checkpoint))
                accelerator.wait_for_everyone()
                if accelerator.is_main_process:
                    tiny_job.mark_complete(checkpoint)
    accelerator.print(f"finished after {done} batches")
    accelerator.wait_for_everyone()
    accelerator.end_training()


if __name__ == "__main__":
    main()
