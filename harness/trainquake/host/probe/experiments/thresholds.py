"""Makes a counter meet its far thresholds every few steps, as it would only in a long run.

The counter keeps its value. What changes is the answer when it is compared with a number that lies ahead
of it, or is divided by one. That answer depends only on the distance between the two. So two runs still
agree if a job makes up for a lost counter, as with `first_step + steps_since_start`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from trainquake.host.probe.state.inventory import Inventory
from trainquake.host.probe.state.paths import VariablePath


class NearThresholds:
    def __init__(self, inventory: Inventory, periods: dict[str, int]) -> None:
        self._inventory = inventory
        self._types = {name: counter_type(period) for name, period in periods.items()}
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


def counter_type(period: int) -> type[int]:
    """`period` is negative for one that counts down."""

    def compare(operation: Callable[[Any, Any], Any]) -> Callable[[int, Any], Any]:
        def method(self: int, other: Any) -> Any:
            distance = other - int(self) if type(other) is int else 0
            if distance * period <= 0 or distance % period:
                return operation(int(self), int(other) if isinstance(other, Counter) else other)
            is_equality = operation in (operator.eq, operator.ne)
            return operation(other if is_equality else other + period, other)

        return method

    def shift(operation: Callable[[Any, Any], Any]) -> Callable[[int, Any], Any]:
        def method(self: int, other: Any) -> Any:
            return Counter(operation(int(self), other)) if type(other) is int else operation(int(self), other)

        return method

    def remainder(self: int, other: Any) -> Any:
        return int(self) % other % abs(period) if type(other) is int else int(self) % other

    def quotient(self: int, other: Any) -> Any:
        return int(self) // other + (type(other) is int and int(self) % other % abs(period))

    class Counter(int):
        __slots__ = ()
        __hash__ = int.__hash__
        __eq__, __ne__ = compare(operator.eq), compare(operator.ne)
        __lt__, __le__ = compare(operator.lt), compare(operator.le)
        __gt__, __ge__ = compare(operator.gt), compare(operator.ge)
        __add__ = __radd__ = shift(operator.add)
        __sub__ = shift(operator.sub)
        __mod__, __floordiv__ = remainder, quotient

        def __reduce__(self) -> tuple[Any, ...]:
            return int, (int(self),)

    return Counter
