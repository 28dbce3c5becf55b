"""Trains unusual models under the probe's hooks, with no job around them, and prints what the probe saw."""

import copy
import gc
import io
import json
import os
import warnings
import weakref

import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.checkpoint import checkpoint

os.environ["TRAINQUAKE_ATTEMPT"] = "0/1"
from trainquake.host.adapters.torchft import TERMS
from trainquake.host.probe.observer import Observer

observer, failures, seen = Observer(TERMS), [], {}
observer.guard._fail = failures.append
observer.torch_imported()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.first(x).tanh())


def train(name, model, call=None):
    optimizer = torch.optim.Adam(model.parameters())
    observer.batches_seen.watch_models()
    for number in range(3):
        (call or model)(torch.full((2, 4), float(number))).sum().backward()
        optimizer.step()
    observer.commits.report(1, 1, None)
    reading = observer.readings.take(look_again=True)
    parts = [f"{part.owner}: {part.kind}" for part in reading.parts if part.kind != "random state"]
    batches = observer.batches_seen.of_the_round().fields().get("batches", [])
    seen[name] = {
        "parts": parts,
        "batches": len(batches),
        "moved": sorted(observer.inventory.changed_by_forward),
    }


def compiled():
    net = torch.compile(Net(), backend="eager", fullgraph=True)
    train("compiled", net)


def compiled_in_place():
    net = Net()
    net.compile(backend="eager", fullgraph=True)
    train("compiled in place", net)


def compiled_step():
    net = Net()
    step = torch.compile(lambda x: nn.MSELoss()(net(x), x), backend="eager", fullgraph=True)
    train("compiled step", net, step)


def with_a_graph_break():
    net = Net()
    net.first.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    train("graph break", net, torch.compile(lambda x: net(x) * 2, backend="eager"))


def scripted():
    net = torch.jit.script(Net())
    train("scripted", net)


def recomputed():
    net = Net()
    listed = nn.ModuleList([net])
    train("recomputed", listed, lambda x: checkpoint(net, x, use_reentrant=False))


def with_company():
    net = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.LazyLinear(4))
    net(torch.ones(1, 4))
    teacher = nn.ModuleDict({"lazy": nn.LazyLinear(2), "meta": nn.Linear(2, 2, device="meta")})
    helpers = {"average": swa_utils.AveragedModel(net), "memory": copy.deepcopy(nn.LSTM(2, 2))}
    other = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1)
    plateau = lr_scheduler.ReduceLROnPlateau(other)
    train("with company", net)
    return teacher, helpers, plateau


def pickled_and_deleted():
    net = Net()
    train("pickled", net)
    torch.save(net, file := io.BytesIO())
    twin, weight = copy.deepcopy(net), weakref.ref(net.first.weight)
    twin.last.bias.data += 1
    seen["untouched"] = b"trainquake" not in file.getvalue() and not twin(torch.ones(4)).equal(
        net(torch.ones(4))
    )
    del net
    gc.collect()
    seen["freed"] = weight() is None


warnings.simplefilter("ignore")
for case in (
    pickled_and_deleted,
    with_company,
    recomputed,
    scripted,
    compiled,
    compiled_in_place,
    compiled_step,
    with_a_graph_break,
):
    case()
    gc.collect()
print(json.dumps(seen | {"failures": failures}))
