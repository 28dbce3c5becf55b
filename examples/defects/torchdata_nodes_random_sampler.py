"""A SamplerWrapper around torchdata's RandomSampler resumes a later epoch in the first epoch's order."""

import sys

import torch
from torchdata.nodes import Loader, SamplerWrapper
from torchdata.stateful_dataloader.sampler import RandomSampler


def build() -> Loader[int]:
    sampler = RandomSampler(range(10), generator=torch.Generator().manual_seed(1))
    return Loader(SamplerWrapper(sampler))


def main() -> int:
    loader = build()
    list(loader)
    second_epoch = iter(loader)
    print(f"read before the checkpoint: {[next(second_epoch) for _ in range(4)]}")
    state = loader.state_dict()
    expected = list(second_epoch)

    resumed = build()
    resumed.load_state_dict(state)
    got = list(resumed)
    print(f"expected: {expected}")
    print(f"got:      {got}")
    return int(got != expected)


if __name__ == "__main__":
    sys.exit(main())
