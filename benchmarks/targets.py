"""How a benchmark says what it measured."""

import sys

missed: list[str] = []


def report(
    what: str, value: float, unit: str = "", *, most: float | None = None, least: float | None = None
) -> None:
    holds = (most is None or value <= most) and (least is None or value >= least)
    target = f"at most {most:g}" if most is not None else f"at least {least:g}" if least is not None else ""
    print(
        f"{'' if not target else 'ok' if holds else 'MISSED':<7}{what}: {value:,.4g}{unit}"
        + f" ({target})" * bool(target),
        flush=True,
    )
    missed.extend([what] * (not holds))


def leave() -> None:
    sys.exit(bool(missed))
