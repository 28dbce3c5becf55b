"""What tiny-llama trains, and how: all that a rank and a replay have in common."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from trainquake.host.replay import Replayable
from trainquake.host.workloads.tiny_llama.data import corpus
from trainquake.host.workloads.tiny_llama.model import TinyLlama


class Recipe:
    def __init__(self, settings: SimpleNamespace, device: torch.device) -> None:
        self.settings = settings
        self.device = device
        torch.manual_seed(settings.seed)
        self.model = TinyLlama(settings.dim, settings.layers, settings.heads, settings.context).to(device)
        self.corpus = corpus(settings.text, settings.context, settings.seed)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=settings.lr, fused=True)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self.rate)
        self.outer = [
            torch.optim.SGD(part.parameters(), settings.outer_lr, settings.outer_momentum, nesterov=True)
            for part in self.model.fragments(settings.fragments)
            if settings.sync == "diloco"
        ]

    def rate(self, updates: int) -> float:
        """Warm-up, then a decay that does not depend on the job's length."""
        progress = (updates + 1) / self.settings.warmup
        return float(min(progress, progress**-0.25))

    def batch(self, ids: Sequence[int]) -> torch.Tensor:
        return self.corpus.batch(ids).to(self.device)


def replayable(settings: dict[str, Any]) -> Replayable:
    recipe = Recipe(SimpleNamespace(**settings), torch.device("cpu"))
    return Replayable(
        optimizer=recipe.optimizer,
        loss=lambda ids: recipe.model(recipe.batch(ids)),
        scheduler=recipe.scheduler,
        outer_optimizers=recipe.outer,
        sync_delay=settings["fragment_sync_delay"],
    )
