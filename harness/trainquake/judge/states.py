"""Comparing two ranks' states."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from trainquake.history.events import State
from trainquake.words import listed


def differences(own: State, other: State) -> str:
    """What differs, in words; nothing if they are the same."""
    parts = []
    if own.learning_rates != other.learning_rates:
        parts.append(f"learning rate ({learning_rate_pair(own.learning_rates, other.learning_rates)})")
    if own.parameters != other.parameters:
        parts.append("parameters")
    if own.optimizer != other.optimizer:
        parts.append("optimizer state")
    return listed(parts)


def learning_rate_pair(own: Sequence[float | None], other: Sequence[float | None]) -> str:
    for mine, theirs in zip(own, other, strict=False):
        if mine != theirs:
            if mine is None or theirs is None:
                return " against ".join(
                    "NaN or infinite" if at is None else f"{at:.4g}" for at in (mine, theirs)
                )
            digits = next(digits for digits in range(4, 18) if f"{mine:.{digits}g}" != f"{theirs:.{digits}g}")
            return f"{mine:.{digits}g} against {theirs:.{digits}g}"
    return f"{len(own)} parameter groups against {len(other)}"


def few(names: Iterable[str], most: int = 6) -> str:
    shown = list(names)
    return listed(shown if len(shown) <= most else [*shown[: most - 1], f"{len(shown) - most + 1} more"])


def owners(labels: Iterable[str]) -> str:
    """The objects that parts with these labels belong to."""
    return few(dict.fromkeys(f"`{label.split('`')[1]}`" for label in labels), 12)
