"""Trainer number `index` of a seed, which depends on nothing else."""

from __future__ import annotations

import random

from trainers.plain import plain_trainer
from trainers.replicated import torchft_trainer
from trainers.trainer import Trainer

FAMILIES = ("plain", "torchft")


def generate(seed: int, index: int) -> Trainer:
    dice = random.Random(f"{seed}/{index}")
    return torchft_trainer(dice) if index % 5 == 4 else plain_trainer(dice)
