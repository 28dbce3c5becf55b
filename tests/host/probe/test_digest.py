"""Digests are over bits."""

import json
import pickle
import subprocess
import sys
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import JOBS
from trainquake.host.probe.files import disk
from trainquake.host.probe.state.training import SyncedState
from trainquake.host.probe.steps.losses import Losses
from trainquake.host.probe.tensors import crc, device
from trainquake.host.probe.tensors import digest as digest_module
from trainquake.host.probe.tensors.digest import TensorDigest, digest


def as_on_a_device(tensor):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(digest_module, "is_on_a_device", lambda tensor: True)
        return digest([tensor])


DIGESTS = [lambda tensor: digest([tensor]), as_on_a_device]


@pytest.mark.parametrize("chunk", [1 << 27, 1 << 20])
@pytest.mark.parametrize(
    "size",
    [0, 1, 4, 5000, *(times * crc.LENGTH + more for times in (1, 2, 8, 16, 50) for more in (-1, 0, 1, 8))],
)
def test_equal_bits_have_one_digest_on_the_cpu_and_on_a_device(size, chunk, monkeypatch):
    monkeypatch.setattr(crc, "_CHUNK", chunk)
    # It begins at an odd place in its storage, as a shard may.
    tensor = torch.randint(
        256, (size + 3,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size)
    )[3:]
    before = tensor.numpy().tobytes()
    assert as_on_a_device(tensor) == digest([tensor])
    assert len(crc.shortened(tensor)) <= crc.LENGTH
    assert tensor.numpy().tobytes() == before
    # As in the runs that earlier releases have stored.
    assert TensorDigest([tensor]).each() == f"{zlib.crc32(before):08x}"


@pytest.mark.parametrize("kind", [float, int])
def test_a_number_on_a_device_has_the_digest_of_the_plain_one_when_it_was_read(kind):
    scale = torch.tensor([1024.0])
    read = device.Number(scale, kind)
    scale *= 2
    assert digest([read]) == digest([kind(1024)])


@pytest.mark.parametrize("measure", DIGESTS, ids=["cpu", "device"])
@given(st.sampled_from([torch.float32, torch.bfloat16, torch.float64]), st.integers(1, 5000), st.data())
def test_any_flipped_bit_changes_it(measure, dtype, size, data):
    tensor = torch.linspace(-1, 1, size).to(dtype)
    flipped = tensor.clone()
    assert measure(flipped) == measure(tensor)
    flipped.view(torch.uint8)[data.draw(st.integers(0, tensor.nbytes - 1))] ^= 1 << data.draw(
        st.integers(0, 7)
    )
    assert measure(flipped) != measure(tensor)


@pytest.mark.parametrize("measure", DIGESTS, ids=["cpu", "device"])
def test_order_matters_and_memory_layout_does_not(measure):
    tensor = torch.arange(4096.0).view(64, 64)
    assert measure(tensor.t()) == measure(tensor.t().contiguous()) != measure(tensor)
    assert measure(torch.tensor(0.0)) != measure(torch.tensor(-0.0))
    assert measure(torch.tensor(float("nan"))) == measure(torch.tensor(float("nan")))


def test_optimizer_state_counts_by_its_parameter_whatever_order_it_was_made_in():
    first, second = parameters = [torch.nn.Parameter(torch.zeros(2)) for _ in range(2)]

    def state(*momenta):
        optimizer = torch.optim.SGD(parameters, lr=0.1)
        for parameter, momentum in momenta:
            optimizer.state[parameter]["momentum_buffer"] = torch.full((2,), momentum)
        return SyncedState(parameters, [optimizer]).result()["optimizer"]

    in_order = state((first, 1.0), (second, 2.0))
    assert state((second, 2.0), (first, 1.0)) == in_order
    assert state((second, 1.0), (first, 2.0)) != in_order


def test_an_inferred_loss_sums_micro_batches_and_averages_updates():
    losses = Losses()
    for update in ([1.0, 2.0], [3.0, 4.0]):
        for micro_batch in update:
            losses.backward(torch.tensor(micro_batch))
        losses.updated()
    assert losses.so_far() == {"loss": 5.0, "inferred": True}


def test_a_recorded_loss_replaces_the_inferred_one_even_if_it_comes_after_backward():
    losses = Losses()
    losses.backward(torch.tensor(100.0))
    losses.recorded(2.0)
    assert losses.so_far() == {"loss": 2.0, "inferred": False}


def test_a_watched_torch_load_can_be_pickled(monkeypatch):
    monkeypatch.setattr(torch, "load", torch.load)
    monkeypatch.setattr(torch.serialization, "load", torch.serialization.load)
    monkeypatch.setattr(disk.imports, "after", lambda *_: None)
    disk.watch(print)
    assert pickle.loads(pickle.dumps(torch.load)) is torch.load


def test_a_tensor_with_no_memory_of_its_own_is_not_passed_over():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    with pytest.raises(TypeError, match="cannot read the bits of a Wrapper"):
        digest([torch.Tensor._make_wrapper_subclass(Wrapper, (4,))])


@pytest.mark.slow
def test_unusual_models_are_seen_and_left_as_they_are():
    seen = json.loads(subprocess.check_output([sys.executable, JOBS / "odd_models.py"], text=True))
    assert (seen["failures"], seen["untouched"], seen["freed"]) == ([], True, True)
    for name in ("pickled", "recomputed", "compiled", "compiled in place"):
        assert seen[name]["batches"] == 3 and seen[name]["parts"][0] == "net: parameters"
    assert seen["compiled step"]["batches"] == 0
    company = seen["with company"]
    assert company["moved"] == [["net", "_u"], ["net", "_v"]]
    owners = {part.partition(":")[0] for part in company["parts"]}
    assert owners == {"net", "teacher", "helpers.average", "helpers.memory", "optimizer", "other", "plateau"}
