"""What the jobs in this folder share: a small regression problem and checkpoints that appear whole."""

import argparse
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

WIDTH = 8


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="where checkpoints are saved and looked for")
    return parser


def rows(count: int) -> list[dict[str, torch.Tensor]]:
    """The same `count` samples in every process."""
    samples = []
    for index in range(count):
        x = torch.randn(WIDTH, generator=torch.Generator().manual_seed(index))
        samples.append({"x": x, "y": x.sin().sum(0, keepdim=True)})
    return samples


def network(dropout: float = 0.0) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 1))


def loss_of(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return nn.functional.mse_loss(model(batch["x"]), batch["y"])


def save(state: dict[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / "state.partial"
    with partial.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(folder / "state.pt")


def load(folder: Path) -> dict[str, Any] | None:
    path = folder / "state.pt"
    return torch.load(path, weights_only=False) if path.exists() else None


def mark_complete(checkpoint: Path) -> None:
    (checkpoint / "complete").touch()


def newest_complete(folder: Path) -> Path | None:
    """Of the folders named checkpoint-STEP, the last that was marked complete."""
    return max((marker.parent for marker in folder.glob("checkpoint-*/complete")), key=step_of, default=None)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.rpartition("-")[2])


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


def train(
    folder: Path,
    data: Stateful,
    batches: Callable[[int], Iterable[dict[str, torch.Tensor]]],
    *,
    epochs: int,
    save_every: int | None,
) -> None:
    """A plain loop over `batches(epoch)` that leaves the position within an epoch to `data`.

    It saves every `save_every` steps, or after every epoch if that is None, and at the end.
    """
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "data": data}
    step = first_epoch = 0
    if state := load(folder):
        step, first_epoch = state["step"], state["epoch"]
        for name, part in parts.items():
            part.load_state_dict(state[name])

    def checkpoint(epoch: int) -> None:
        states = {name: part.state_dict() for name, part in parts.items()}
        save({"step": step, "epoch": epoch, **states}, folder)

    for epoch in range(first_epoch, epochs):
        for batch in batches(epoch):
            loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if save_every and step % save_every == 0:
                checkpoint(epoch)
        if not save_every or epoch == epochs - 1:
            checkpoint(epoch + 1)
    print(f"finished at step {step}")
