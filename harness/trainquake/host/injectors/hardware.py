"""Faults of memory and of the GPU. They go through torch, so ROCm and CUDA take the same path."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from trainquake.host.injectors.collective_hook import Collective
from trainquake.host.injectors.victims import RankInjection
from trainquake.host.plugins.keys import Bounds
from trainquake.host.plugins.registry import DEFAULT_DURATION, fault
from trainquake.host.protocol.connection import in_background

_NO_GPU = "the rank has not used a GPU"


@fault("bit-flip", where="rank", manual=True)
def bit_flip(
    injection: RankInjection,
    tensor: Literal["parameter", "gradient"] = "parameter",
    bit: Annotated[int, Bounds(ge=0, le=63)] | None = None,
) -> None:
    """One bit of a parameter or a gradient flips, silently.

    `bit` counts from the least significant. The default is the highest of the mantissa.
    """

    def flip_in_a_gradient(call: Collective) -> None:
        tensors = call.arguments[0] if isinstance(call.arguments[0], list) else call.arguments[:1]
        # A replica that is catching up sends zeros, so the flip waits for a gradient.
        if any(each.any() for each in tensors):
            _flip(injection, tensors, tensor, bit)
        else:
            injection.victim.replicas_hook.before_next(flip_in_a_gradient)

    if tensor == "parameter":
        injection.victim.in_the_trainer(lambda: _flip(injection, injection.parameters, tensor, bit))
    else:
        injection.victim.replicas_hook.before_next(flip_in_a_gradient)


@fault("gpu-error", where="rank", manual=True, needs="gpu")
def gpu_error(injection: RankInjection) -> None:
    """A kernel fails, and spoils the rank's GPU context."""
    injection.victim.in_the_trainer(lambda: _fail_a_kernel(injection))


@fault("gpu-hang", where="rank", manual=True, needs="gpu", duration=DEFAULT_DURATION)
def gpu_hang(injection: RankInjection) -> None:
    """A kernel blocks the trainer's stream for `duration`."""
    injection.victim.in_the_trainer(lambda: _spin_a_kernel(injection))


def _flip(injection: RankInjection, tensors: Sequence[Any], what: str, bit: int | None) -> None:
    """In the largest element of a seeded choice of tensor, where rounding cannot undo it."""
    import torch

    shards = [getattr(tensor, "_local_tensor", tensor).data for tensor in tensors]
    fit = [each for each in shards if each.is_floating_point() and each.numel() and each.is_contiguous()]
    random.Random(injection.seed).shuffle(fit)
    if (tensor := next((each for each in fit if each.any()), None)) is None:
        injection.missed(f"the rank has no {what} to corrupt")
        return
    if bit is None:
        bit = round(-math.log2(torch.finfo(tensor.dtype).eps)) - 1
    if bit >= 8 * tensor.element_size():
        injection.missed(f"{tensor.dtype} has no bit {bit}")
        return
    index = int(tensor.abs().argmax())
    element = tensor.view(-1)[index : index + 1]
    before = element.item()
    element.view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    where = f"element {index} of a {what} of shape {list(tensor.shape)}"
    injection.landed(f"bit {bit} of {where}: {before:.9g} became {element.item():.9g}")


def _fail_a_kernel(injection: RankInjection) -> None:
    """A failed assertion in a kernel. Like a real GPU fault, it spoils the process's context for good."""
    import torch

    if not torch.cuda.is_initialized():
        injection.missed(_NO_GPU)
        return
    # ROCm's runtime may abort the process instead of returning an error.
    injection.lands_if_the_rank_dies("the rank died while it waited for the failing kernel")
    try:
        torch._assert_async(torch.zeros((), dtype=torch.bool, device="cuda"))
        torch.cuda.synchronize()
    except RuntimeError as error:
        injection.landed(f"the runtime said: {str(error).splitlines()[0][:300]}")
        raise
    injection.missed("the kernel's assertion had no effect: this build of torch leaves them out")


def _spin_a_kernel(injection: RankInjection) -> None:
    """A kernel that spins on the trainer's stream."""
    import torch

    if not torch.cuda.is_initialized():
        injection.missed(_NO_GPU)
        return
    # The kernel counts clock ticks, whose rate differs between GPUs.
    start, end, over = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    torch.cuda._sleep(1)
    start.record()
    torch.cuda._sleep(trial := 5_000_000)
    end.record()
    end.synchronize()
    began = time.monotonic()
    torch.cuda._sleep(int(min(injection.duration * trial / (start.elapsed_time(end) / 1000), 2**62)))
    over.record()
    if over.query():
        injection.missed("the spinning kernel ended at once")
        return
    injection.landed("the stream is blocked behind a spinning kernel", at=began)

    def follow() -> None:
        while not over.query():
            time.sleep(0.01)
        injection.ended(f"blocked for {time.monotonic() - began:.2f} s")

    in_background(follow)
