"""One rank of tiny-llama. It trains until it is stopped.

Comments mark each place where the obvious code would meet a defect of torchft 0.2.0.
`options.without` names those that it is to meet.
"""

import copy
import functools
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket
from torchft.local_sgd import DiLoCo, LocalSGD
from torchft.process_group import ProcessGroupDummy

from trainquake.host.probe import record, writing_checkpoint
from trainquake.host.workloads import watchdog
from trainquake.host.workloads.process import run_as_a_process
from trainquake.host.workloads.tiny_llama.recipe import Recipe


class Trainer(Recipe):
    def __init__(self, settings: SimpleNamespace) -> None:
        self.replica = int(os.environ["REPLICA_GROUP_ID"])
        device = torch.device("cpu")
        if settings.device != "cpu":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        if "rccl-watchdog" not in settings.without:
            watchdog.before_any_group()
        # A rank may wait here for a sibling that is itself waiting for a quorum.
        patience = timedelta(seconds=2 * settings.quorum)
        dist.init_process_group("gloo" if settings.device == "cpu" else "nccl", timeout=patience)

        super().__init__(settings, device)
        self.position = 0
        self.saved = ["model", "optimizer", *["scheduler"] * self.avoids("unsaved-scheduler")]
        self.healed = False
        self.manager = self.join()
        if settings.sync != "ddp" and dist.get_world_size() > 1 and self.avoids("split-donors"):
            self.manager.start_quorum = functools.partial(self.follow_rank_0, self.manager.start_quorum)
        self.checkpoint = Path(settings.checkpoints, "latest.pt") if "checkpoints" in vars(settings) else None
        if self.checkpoint is not None and self.checkpoint.exists():
            self.resume(torch.load(self.checkpoint, map_location="cpu"))

    def avoids(self, defect: str) -> bool:
        return defect not in self.settings.without

    def join(self) -> Any:
        settings = self.settings
        over_gloo = settings.device == "cpu" or vars(settings).get("process_group") == "gloo"
        kind = torchft.ProcessGroupGloo if over_gloo else torchft.ProcessGroupNCCL
        group = kind(timeout=timedelta(seconds=settings.collective))
        if self.avoids("rccl-watchdog"):
            watchdog.turn_off_for(group)
        return torchft.Manager(
            pg=group,
            state_dict=self.state_dict,
            load_state_dict=self.load_state_dict,
            min_replica_size=settings.min_replicas,
            use_async_quorum=settings.sync == "ddp"
            or (settings.sync == "local-sgd" and not self.avoids("first-step-scale")),
            # The lighthouse sorts ids as text.
            replica_id=f"replica_{self.replica:04}",
            # The default is fixed when torchft is imported, which a warm start does on another host.
            hostname=socket.gethostname(),
            # A vote waits for siblings, which may sit out a rendezvous and a collective first.
            timeout=timedelta(seconds=4 * settings.collective),
            quorum_timeout=timedelta(seconds=settings.quorum),
            connect_timeout=timedelta(seconds=settings.collective),
            # Without retries a lighthouse restart kills every replica. This is one each half second.
            quorum_retries=int(2 * settings.quorum) * self.avoids("lighthouse-restart"),
            # Equal seeds already give equal weights, and init_sync scales the first step wrongly.
            init_sync=not (self.avoids("first-step-scale") and self.avoids("streaming-unrepeatable")),
        )

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name).state_dict() for name in self.saved}
        state["position"] = self.position
        # On CPU torchft serves the live tensors, and a streaming donor trains on during the transfer.
        return copy.deepcopy(state) if self.avoids("streaming-unrepeatable") else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.saved:
            getattr(self, name).load_state_dict(state[name])
        self.position, self.healed = state["position"], True

    def follow_rank_0(self, start_quorum: Callable[[], None]) -> None:
        """Each rank heals from another replica, and between syncs those hold different weights."""
        start_quorum()
        # Every rank asks each time, since a heal can fail on some of them only.
        healed, self.healed = torch.tensor([int(self.healed)], device=self.device), False
        dist.all_reduce(healed, dist.ReduceOp.MIN)
        for parameter in self.model.parameters() if healed.item() else ():
            moments = [value for _, value in sorted(self.optimizer.state[parameter].items()) if value.dim()]
            for tensor in (parameter.data, *moments):
                dist.broadcast(tensor, src=0)

    def save(self, path: Path) -> None:
        with writing_checkpoint(self.manager.current_step()):
            outer = [each.state_dict() for each in self.outer]
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(partial := path.with_suffix(".partial"), "wb") as file:
                torch.save({**self.state_dict(), "outer": outer, "torchft": self.manager.state_dict()}, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)

    def resume(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)
        self.manager.load_state_dict(state["torchft"])
        for optimizer, saved in zip(self.outer, state["outer"], strict=True):
            optimizer.load_state_dict(saved)

    def train(self) -> None:
        if self.settings.sync == "ddp":
            self.train_ddp()
        else:
            self.train_locally()

    def replicated(self) -> nn.Module:
        if not self.avoids("ddp-survivor-crash"):
            stock: nn.Module = torchft.DistributedDataParallel(self.manager, self.model)
            return stock
        # DDP's own group is a dummy: the hook does the reduction. Buckets must never be rebuilt,
        # or a restarted replica's would differ from the others', and find_unused_parameters sees to that.
        model = nn.parallel.DistributedDataParallel(
            self.model,
            process_group=ProcessGroupDummy(0, 1),
            find_unused_parameters=True,
            init_sync=False,
        )
        model.register_comm_hook(self.manager, reduce_between_replicas)
        return model

    def train_ddp(self) -> None:
        model = self.replicated()
        while True:
            self.manager.start_quorum()
            self.backward(model)
            # After an aborted step nothing moves, so the batch is tried again.
            if self.manager.should_commit():
                self.update()
                self.after_commit()

    def train_locally(self) -> None:
        with self.synchroniser():
            while True:
                step = self.manager.current_step()
                self.backward(self.model)
                self.update()
                if self.manager.current_step() != step:
                    self.after_commit()

    def synchroniser(self) -> Any:
        settings = self.settings
        if settings.sync == "local-sgd":
            return LocalSGD(self.manager, self.model, self.optimizer, settings.sync_every)
        return DiLoCo(
            self.manager,
            self.model.fragments(settings.fragments),
            self.optimizer,
            self.outer,
            settings.sync_every,
            fragment_sync_delay=settings.fragment_sync_delay,
            use_bucketization=True,
        )

    def backward(self, model: nn.Module) -> None:
        ranks = dist.get_world_size()
        turn = (self.position * self.settings.replicas + self.replica) * ranks + dist.get_rank()
        ids = range(turn * self.settings.batch, (turn + 1) * self.settings.batch)
        if self.settings.pause:
            time.sleep(self.settings.pause)
        self.optimizer.zero_grad()
        loss = model(self.batch(ids))
        record(loss=loss, samples=ids)
        loss.backward()
        self.reduce_between_ranks(ranks)

    def reduce_between_ranks(self, ranks: int) -> None:
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat)
        if ranks > 1:
            parts = (flat / ranks).split([gradient.numel() for gradient in gradients])
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.copy_(part.view_as(gradient))

    def update(self) -> None:
        self.optimizer.step()
        self.scheduler.step()
        self.position += 1

    def after_commit(self) -> None:
        step = self.manager.current_step()
        if step % self.settings.evaluate_every == 0:
            with torch.no_grad():
                record(held_out=self.model(self.corpus.held_out.to(self.device)))
        if (
            self.checkpoint
            and step % self.settings.checkpoint_every == 0
            and self.replica == dist.get_rank() == 0
        ):
            self.save(self.checkpoint)


# DDP compares these annotations with the classes, so this module cannot postpone them.
def reduce_between_replicas(manager: Any, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    """torchft's own hook asserts when an allreduce fails, which kills the survivors."""
    manager.allreduce(bucket.buffer()).wait()
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def run(settings: dict[str, Any]) -> None:
    Trainer(SimpleNamespace(**settings)).train()


def main() -> None:
    run_as_a_process(run)


if __name__ == "__main__":
    main()
