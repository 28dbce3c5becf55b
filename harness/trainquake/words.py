"""Small helpers that make messages read as sentences."""

from __future__ import annotations

import difflib
import math
import signal
from collections.abc import Iterable


def listed(items: Iterable[object], conjunction: str = "and") -> str:
    names = [str(item) for item in items]
    if len(names) < 2:
        return "".join(names)
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def replicas(numbers: Iterable[int], noun: str = "replica") -> str:
    ordered = sorted(set(numbers))
    return f"{noun}{'' if len(ordered) == 1 else 's'} {listed(ordered)}"


def component(name: int | str) -> str:
    """A replica, from its number, or a service, from its name."""
    return f"the {name}" if isinstance(name, str) else f"replica {name}"


def seconds(value: float) -> str:
    if math.isinf(value):
        return "forever"
    if value >= 600:
        if value >= 2 * 86400:
            return f"{value / 86400:.1f} days"
        hours, rest = divmod(round(value), 3600)
        parts = zip((hours, *divmod(rest, 60)), ("h", "min", "s"), strict=True)
        return " ".join(f"{number} {unit}" for number, unit in parts if number)
    if 0 < value < 0.01:
        return f"{value * 1000:.2g} ms"
    return f"{round(value, 2 if value < 10 else 1):g} s"


def step_time(value: float) -> str:
    """With three digits, since a step may take a few hundredths of a second."""
    return f"{value * 1000:.3g} ms" if value < 0.9995 else seconds(value)


def byte_count(count: float) -> str:
    power = min(4, int(math.log10(max(1, count)) // 3))
    return f"{count / 1000**power:.4g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


def exit_status(code: int) -> str:
    if code >= 0:
        return f"exit status {code}"
    try:
        return signal.Signals(-code).name
    except ValueError:
        return f"signal {-code}"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The nearest choice as a question, or else all of them."""
    known = list(choices)
    near = difflib.get_close_matches(word[:100], known, n=1)
    return f"did you mean {near[0]!r}?" if near else f"use one of: {', '.join(known)}"


def few(names: Iterable[str], most: int = 6) -> str:
    shown = list(names)
    return listed(shown if len(shown) <= most else [*shown[: most - 1], f"{len(shown) - most + 1} more"])
