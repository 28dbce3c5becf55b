"""Digests that are computed on the device."""

import time
import zlib

import pytest
import torch

from trainquake.host.probe.state.matching import Snapshot, find, snapshot_of
from trainquake.host.probe.state.parts import of_tensors
from trainquake.host.probe.state.training import SyncedState
from trainquake.host.probe.tensors import digest as module
from trainquake.host.probe.tensors.digest import TensorDigest, digest

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _the_cpu_takes_the_device_s_path(device, monkeypatch, request):
    if device == "cpu" and "pinned" not in request.node.name:
        monkeypatch.setattr(module, "is_on_a_device", lambda tensor: True)


def tensors():
    generator = torch.Generator().manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        for size in (1, 3, 1024, 5001):
            yield torch.randn(size, generator=generator).to(dtype)
    # More than one chunk.
    yield torch.randn(2**25 + 1027, generator=generator)
    yield torch.tensor([float("nan"), float("inf"), -0.0])
    yield torch.empty(0)


def test_the_device_and_the_cpu_agree(device):
    on_cpu = list(tensors())
    on_device = [each.to(device, copy=True) for each in on_cpu]
    crcs = (zlib.crc32(bytes(tensor.view(torch.uint8).numpy())) if len(tensor) else 0 for tensor in on_cpu)
    assert TensorDigest(on_device).each() == "".join(f"{crc:08x}" for crc in crcs)
    assert digest(on_device) == digest(on_cpu)
    # A shard can begin anywhere in its storage.
    assert digest(each[1:] for each in on_device) == digest(each[1:] for each in on_cpu)


def test_live_state_is_found_in_a_copy_on_the_cpu(device):
    live = [
        ("weight", torch.randn(5, 3).to(device)),
        ("mask", torch.ones(1, 4, dtype=torch.bool).to(device)[:, 0]),
    ]
    live += [("bias", torch.randn(3).to(device)), ("unsent", torch.randn(7).to(device))]
    sent = {name: each.to("cpu", copy=True) for name, each in live[:3]}
    sent["bias"] += 1
    state = snapshot_of({"net": sent, "other": torch.ones(2)})
    held = Snapshot(live, TensorDigest(tensor for _, tensor in live))
    assert find([of_tensors("model", live)], [live], held, state) == ("==~-", ["other"])


def test_one_flipped_bit_changes_it(device):
    for tensor in (each.to(device) for each in tensors() if each.numel()):
        before = digest([tensor])
        tensor.view(torch.uint8)[-1] ^= 1
        assert digest([tensor]) != before


def keep_busy(device):
    if device != "cpu":
        torch.cuda._sleep(1_000_000_000)


def test_it_is_of_the_moment_when_it_was_asked_for(device):
    tensor = torch.ones(100_000, device=device)
    keep_busy(device)
    asked = TensorDigest([tensor])
    tensor += 1
    assert asked.result() == digest([torch.ones(100_000)])


def test_pinned_memory_is_read_after_the_copy_that_fills_it(device):
    """DiLoCo keeps the weights of its last sync this way."""
    weights = torch.ones(1_000_000, device=device)

    def digest_while_copying(as_it_is):
        kept = torch.zeros(1_000_000, pin_memory=device != "cpu")
        keep_busy(device)
        return TensorDigest([kept.copy_(weights, non_blocking=True)], as_it_is).result()

    right = digest([weights])
    assert digest_while_copying(as_it_is=False) == right
    if device != "cpu":
        assert digest_while_copying(as_it_is=True) != right


def test_its_cost_at_a_billion_weights(device, capsys):
    """A hundredth of that on the CPU. With gradients, Adam's moments and its step, it takes 20 GB."""
    size = 10_000_000 if device != "cpu" else 100_000
    if device != "cpu" and torch.cuda.mem_get_info()[0] < 22e9:
        pytest.skip("it needs 22 GB of free GPU memory")
    parameters = [torch.nn.Parameter(torch.randn(size, device=device)) for _ in range(100)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.AdamW(parameters)

    def timed(work):
        work()
        wait = torch.cuda.synchronize if device != "cpu" else lambda: None
        wait()
        began = time.perf_counter()
        work()
        wait()
        return time.perf_counter() - began

    step = timed(optimizer.step)
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
    cost = timed(lambda: SyncedState(parameters, [optimizer]).result())
    with capsys.disabled():
        print(f"\n{100 * size:,} weights on {device}: digest {cost:.3f} s, {cost / step:.1f} × AdamW's step")
    assert cost < 10
    if device != "cpu":
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1e9
        parameters.clear()
        optimizer = parameter = None
        torch.cuda.empty_cache()
