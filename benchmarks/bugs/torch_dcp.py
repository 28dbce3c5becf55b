"""A loop that gives one dictionary of stateful objects to torch.distributed.checkpoint, to load and save."""

from typing import Any

import tiny_job
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.utils.data import default_collate

STEPS = 28
SAVE_EVERY = 4
BATCH = 4
SAMPLES = 40


class OptimizerState:
    """A load fills in what the state already holds, and a new optimizer's own state holds no moments."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer

    def state_dict(self) -> dict[str, Any]:
        return get_optimizer_state_dict(self.model, self.optimizer)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_optimizer_state_dict(self.model, self.optimizer, state)


def main() -> None:
    folder = tiny_job.arguments(__doc__).parse_args().folder
    model = tiny_job.network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)
    states = {"model": model, "optimizer": OptimizerState(model, optimizer), "scheduler": scheduler}
    done = 0
    if checkpoint := tiny_job.newest_complete(folder):
        dcp.load(states, checkpoint_id=checkpoint)
        done = tiny_job.step_of(checkpoint)

    samples = tiny_job.rows(SAMPLES)
    for step in range(done + 1, STEPS + 1):
        start = (step - 1) * BATCH % SAMPLES
        tiny_job.loss_of(model, default_collate(samples[start : start + BATCH])).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % SAVE_EVERY == 0:
            checkpoint = folder / f"checkpoint-{step}"
            dcp.save(states, checkpoint_id=checkpoint)
            tiny_job.mark_complete(checkpoint)
    print(f"finished at step {STEPS}")


if __name__ == "__main__":
    main()
