"""Seeded figures of a suite's nights, with the kinds of noise that real runs have."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Noise:
    #: The range of a time's standard deviation, in logarithms. Each test draws its own.
    spread: tuple[float, float]
    #: That of the machine's speed, which all tests of a night share. Half of it carries over to the next.
    machine: float
    #: The share of runs with an outlier in a time: on average 1.5 times as long, with an exponential tail.
    outliers: float
    #: The share of tests whose recovery has a slow mode, and how many times as long that is.
    two_modes: float = 0.25
    slow_mode: tuple[float, float] = (1.3, 2.2)


NOISES = {
    "quiet": Noise(spread=(0.01, 0.05), machine=0.01, outliers=0.005),
    "usual": Noise(spread=(0.03, 0.12), machine=0.03, outliers=0.01),
    "harsh": Noise(spread=(0.08, 0.2), machine=0.06, outliers=0.03, two_modes=0.5, slow_mode=(1.5, 2.8)),
}


def simulate(noise: Noise, seed: int, tests: int, nights: int) -> list[dict[str, np.ndarray]]:
    """For each test, each figure on each night. All are far above the floors, which would hide noise."""
    rng = np.random.default_rng(seed)
    machine = np.zeros(nights)
    for night in range(nights):
        machine[night] = 0.5 * machine[night - 1] + rng.normal(0, noise.machine * np.sqrt(0.75))
    return [_one_test(noise, rng, np.exp(machine)) for _ in range(tests)]


def _one_test(noise: Noise, rng: np.random.Generator, machine: np.ndarray) -> dict[str, np.ndarray]:
    nights = len(machine)

    def skewed(scale: float = 1.0) -> np.ndarray:
        # A gamma variable with a mean of 0, a deviation of 1 and a skew of 1.
        return np.exp(scale * rng.uniform(*noise.spread) * (rng.gamma(4, size=nights) - 4) / 2)

    def outliers(scale: float = 1.0) -> np.ndarray:
        return 1 + (rng.random(nights) < noise.outliers) * rng.exponential(0.5 * scale, nights)

    # A slow recovery shows in the stall and in the lost time too.
    fault = machine * outliers()
    if rng.random() < noise.two_modes:
        is_slow = rng.random(nights) < rng.uniform(0.05, 0.6)
        fault = fault * np.where(is_slow, rng.uniform(*noise.slow_mode), 1)
    return {
        "recovery": 100 * fault * skewed(),
        "stall": 20 * fault * skewed(),
        "lost-time": 50 * fault * skewed(),
        # It is a mean over many steps.
        "step": 0.5 * machine * skewed(0.5) * outliers(0.5),
        "start": 90 * machine * skewed() * outliers(),
        "loss": 3 * (1 + rng.normal(0, rng.uniform(0, noise.spread[1] / 8), nights)),
    }
