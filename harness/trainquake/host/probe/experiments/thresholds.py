"""Makes a counter meet its far thresholds every few steps, as it would only in a long run.

The counter keeps its value. What changes is the answer when it is compared with a number that lies ahead
of it, or is divided by one. That answer depends only on the distance between the two. So two runs still
agree if a job makes up for a lost counter, as with `first_step + steps_since_start`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from trainquake.host.probe.state.inventory import Inventory
from trainquake.host.probe.state.paths import VariablePath


class NearThresholds:
    def __init__(self, inventory: Inventory, periods: dict[str, int], beyond: dict[str, int]) -> None:
        self._inventory = inventory
        self._types = {name: counter_type(period, beyond.get(name)) for name, period in periods.items()}
        self._paths: dict[str, VariablePath] = {}

    def renew(self) -> None:
        """The job may have put a plain number there since the last step."""
        thread = self._inventory.thread
        if self._types.keys() - self._paths.keys():
            variables = self._inventory.variables()[0]
            self._paths |= {name: variables[name].path for name in self._types.keys() & variables.keys()}
        for name, path in self._paths.items():
            if type(value := path.follow(thread)) is int:
                path.assign(thread, self._types[name](value))


def counter_type(period: int, beyond: int | None = None) -> type[int]:
    """`period` is negative for one that counts down. A threshold up to `beyond` is left as it is."""

    def compare(operation: Callable[[Any, Any], Any]) -> Callable[[Counter, Any], Any]:
        is_equality = operation in (operator.eq, operator.ne)

        def method(self: Counter, other: Any) -> Any:
            is_a_threshold = type(other) is int or (type(other) is float and other.is_integer())
            is_far = is_a_threshold and (beyond is None or self.modulus or other > beyond)
            distance = int(other) - int(self) if is_far else 0
            if self.modulus and is_equality:
                distance %= self.modulus if period > 0 else -self.modulus
            if distance * period <= 0 or distance % period:
                return operation(int(self), int(other) if isinstance(other, Counter) else other)
            return operation(int(other) if is_equality else int(other) + period, int(other))

        return method

    def shift(operation: Callable[[Any, Any], Any]) -> Callable[[Counter, Any], Any]:
        def method(self: Counter, other: Any) -> Any:
            return Counter(operation(int(self), other)) if type(other) is int else operation(int(self), other)

        return method

    class Counter(int):
        __slots__ = ()
        modulus = 0
        __hash__ = int.__hash__
        __eq__, __ne__ = compare(operator.eq), compare(operator.ne)
        __lt__, __le__ = compare(operator.lt), compare(operator.le)
        __gt__, __ge__ = compare(operator.gt), compare(operator.ge)
        __add__ = __radd__ = shift(operator.add)
        __sub__ = shift(operator.sub)

        def __mod__(self, other: Any) -> Any:
            rest = int(self) % other
            return remainder_type(other)(rest) if type(other) is int else rest

        def __floordiv__(self, other: Any) -> Any:
            return int(self) // other + (type(other) is int and int(self) % other % abs(period))

        def __bool__(self) -> bool:
            return bool(self != 0)

        def __reduce__(self) -> tuple[Any, ...]:
            return int, (int(self),)

    @functools.cache
    def remainder_type(modulus: int) -> Callable[[int], int]:
        """Any other remainder lies ahead of one, since it comes round again."""
        return type("Remainder", (Counter,), {"__slots__": (), "modulus": modulus})

    return Counter
