"""tiny-llama with one mistake, of the kinds that people make in a torchft trainer. `options.bug` names it."""

import copy
import time
from types import SimpleNamespace
from typing import Any

import torch

from trainquake.host.workloads.process import run_as_a_process
from trainquake.host.workloads.tiny_llama.train import Trainer


class Planted(Trainer):
    def __init__(self, settings: SimpleNamespace) -> None:
        self.bug, self.healed = settings.bug, False
        super().__init__(settings)
        if self.bug == "seed differs by replica":
            torch.manual_seed(self.replica)
            torch.nn.init.normal_(self.model.embedding.weight)
        if self.bug == "one shard for all":
            self.replica = 0
        self._reduce, self._vote = self.manager.allreduce, self.manager.should_commit
        self.manager.allreduce, self.manager.should_commit = self.allreduce, self.should_commit

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own, self.healed = self.state_dict(), True
        if self.bug.endswith(" left out of healing"):
            name = self.bug.split()[0]
            state[name] = own[name]
        if self.bug == "one layer not healed":
            state["model"]["head.1.weight"] = own["model"]["head.1.weight"]
        if self.bug == "healed through half precision":
            state["model"] = {name: each.half().float() for name, each in state["model"].items()}
        if self.bug == "heal takes too long":
            time.sleep(3.5)
        super().load_state_dict(state)

    def allreduce(self, tensor: torch.Tensor, **options: Any) -> Any:
        present, everyone = self.manager.num_participants(), self.settings.replicas
        if self.bug == "divided by all replicas, present or not":
            tensor *= present / everyone
        if self.bug == "summed and not averaged":
            tensor *= present
        if self.bug == "one replica's update lost" and self.replica == 1 and self.manager.current_step() == 8:
            tensor.zero_()
        if self.bug == "sent in half precision":
            tensor.copy_(tensor.bfloat16())
        return self._reduce(tensor, **options)

    def should_commit(self) -> bool:
        if committed := self._vote():
            return committed
        if self.bug == "optimizer stepped after an aborted step":
            self.optimizer.step()
        if self.bug == "scheduler stepped after an aborted step":
            self.scheduler.step()
        if self.bug == "crashes on an aborted step":
            raise RuntimeError("the step was refused")
        self.leftovers = [copy.deepcopy(each.grad) for each in self.model.parameters()]
        return False

    def update(self) -> None:
        if self.bug == "gradient kept after an aborted step":
            for parameter, old in zip(self.model.parameters(), vars(self).pop("leftovers", ()), strict=False):
                parameter.grad += old
        if self.bug == "outer momentum lost in healing" and vars(self).pop("healed", False):
            self.outer[0].state.clear()
        super().update()


def run(settings: dict[str, Any]) -> None:
    Planted(SimpleNamespace(**settings)).train()


def main() -> None:
    run_as_a_process(run)
