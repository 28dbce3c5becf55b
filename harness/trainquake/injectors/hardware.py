"""Faults of memory and of the GPU. They go through torch, so ROCm and CUDA take the same path."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Sequence
from typing import Any

from trainquake.injectors.hit import Report
from trainquake.wire import in_background

_NO_GPU = "the rank has not used a GPU"


def flip_a_bit(hit: Report, tensors: Sequence[Any]) -> None:
    """In the largest element of a seeded choice of tensor, where rounding cannot undo it."""
    import torch

    shards = [getattr(tensor, "_local_tensor", tensor).data for tensor in tensors]
    fit = [each for each in shards if each.is_floating_point() and each.numel() and each.is_contiguous()]
    random.Random(hit.seed).shuffle(fit)
    if (tensor := next((each for each in fit if each.any()), None)) is None:
        hit.missed(f"the rank has no {hit.settings['tensor']} to corrupt")
        return
    bit = hit.settings["bit"]
    if bit is None:
        bit = round(-math.log2(torch.finfo(tensor.dtype).eps)) - 1
    if bit >= 8 * tensor.element_size():
        hit.missed(f"{tensor.dtype} has no bit {bit}")
        return
    index = int(tensor.abs().argmax())
    element = tensor.view(-1)[index : index + 1]
    before = element.item()
    element.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    where = f"element {index} of a {hit.settings['tensor']} of shape {list(tensor.shape)}"
    hit.landed(f"bit {bit} of {where}: {before:.9g} became {element.item():.9g}")


def gpu_error(hit: Report) -> None:
    """A failed assertion in a kernel. Like a real GPU fault, it spoils the process's context for good."""
    import torch

    if not torch.cuda.is_initialized():
        hit.missed(_NO_GPU)
        return
    # ROCm's runtime may abort the process instead of returning an error.
    hit.lands_if_the_rank_dies("the rank died while it waited for the failing kernel")
    try:
        torch._assert_async(torch.zeros((), dtype=torch.bool, device="cuda"))
        torch.cuda.synchronize()
    except RuntimeError as error:
        hit.landed(f"the runtime said: {str(error).splitlines()[0][:300]}")
        raise
    hit.missed("the kernel's assertion had no effect: this build of torch leaves them out")


def gpu_hang(hit: Report) -> None:
    """A kernel that spins on the trainer's stream."""
    import torch

    if not torch.cuda.is_initialized():
        hit.missed(_NO_GPU)
        return
    # The kernel counts clock ticks, whose rate differs between GPUs.
    start, end, over = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    torch.cuda._sleep(1)
    start.record()
    torch.cuda._sleep(trial := 5_000_000)
    end.record()
    end.synchronize()
    began = time.monotonic()
    torch.cuda._sleep(int(min(hit.duration * trial / (start.elapsed_time(end) / 1000), 2**62)))
    over.record()
    if over.query():
        hit.missed("the spinning kernel ended at once")
        return
    hit.landed("the stream is blocked behind a spinning kernel", at=began)

    def follow() -> None:
        while not over.query():
            time.sleep(0.01)
        hit.ended(f"blocked for {time.monotonic() - began:.2f} s")

    in_background(follow)
