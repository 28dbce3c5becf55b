"""One replica of a small torchft job. It has a bug that shows only after a crash."""

import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torchft
from torch import nn

STEPS, BATCH = 2000, 32


class DDP(torchft.DistributedDataParallel):
    """torchft 0.2's own hook crashes the survivors when a peer dies in an allreduce. This one does not."""

    @staticmethod
    def _comm_hook(manager: torchft.Manager, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        manager.allreduce(bucket.buffer()).wait()
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done


def main() -> None:
    replica, replicas = int(os.environ["REPLICA_GROUP_ID"]), int(os.environ["NUM_REPLICA_GROUPS"])
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs = torch.randn(STEPS, replicas, BATCH, 16)
    labels = (inputs @ torch.randn(16, 4)).argmax(-1)

    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / 10))

    # What a restarted replica copies from a live one.
    shared: dict[str, Any] = {"model": model, "optimizer": optimizer}

    def load_state_dict(state: dict[str, Any]) -> None:
        for name, part in shared.items():
            part.load_state_dict(state[name])

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=2)),
        state_dict=lambda: {name: part.state_dict() for name, part in shared.items()},
        load_state_dict=load_state_dict,
        min_replica_size=2,
        replica_id=f"replica_{replica}",
        init_sync=False,  # Every replica starts from the same seed.
    )
    ddp = DDP(manager, model)

    while (step := manager.current_step()) < STEPS:
        manager.start_quorum()
        optimizer.zero_grad()
        time.sleep(0.05)  # Stands in for the work of a real model.
        nn.functional.cross_entropy(ddp(inputs[step, replica]), labels[step, replica]).backward()
        if manager.should_commit():
            optimizer.step()
            scheduler.step()


if __name__ == "__main__":
    main()
