"""Digests of every part of a trainer's state at one moment, as events have them."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable
from typing import Any

import torch

from trainquake.host.probe.agent_link.link import Link
from trainquake.host.probe.state import matching, variables
from trainquake.host.probe.state.inventory import Inventory
from trainquake.host.probe.state.parts import UNREADABLE, Items, LivePart
from trainquake.host.probe.tensors.device import Copies, arrived, busy_device, local
from trainquake.host.probe.tensors.digest import TensorDigest
from trainquake.host.protocol import Fields, combined

_MOST_LEFT_OUT = 20
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Readings:
    def __init__(self, link: Link, inventory: Inventory) -> None:
        self.inventory = inventory
        self._link = link
        self._sent: set[int] = set()
        self._layout: tuple[object, int] = (None, 0)
        #: Of the state, as last read.
        self.bytes = 0
        #: Weights that were infinite from the start, as a mask is.
        self._masks: set[str] | None = None

    def take(self, look_again: bool = False, with_variables: bool = False) -> Reading:
        parts = self.inventory.parts(look_again)
        items = [part.read() for part in parts]
        reading = Reading(
            parts, items, self._layout_of(parts, items), self.inventory.optimizers.learning_rates()
        )
        if with_variables:
            found, reading.left_out = self.inventory.variables()
            reading.variables = variables.read(found)
        return reading

    def everything(self) -> Fields:
        """A `Held`, after a new search of the trainer."""
        held: Fields = self.take(look_again=True, with_variables=True).fields()["held"]
        return held

    def extremes(self, reading: Reading, skipped: bool) -> Extremes:
        # A copy may be of gradients, which are infinite in a step that a scaler has `skipped`.
        kinds = ("parameters", "other parameters", *["copy"] * (not skipped))
        weights = [
            (f"{part.owner}.{name}", tensor)
            for part, items in zip(reading.parts, reading.items, strict=True)
            if part.kind in kinds
            for name, each in items
            if isinstance(each, torch.Tensor) and (tensor := local(each)).dtype in _FLOATS and tensor.numel()
        ]
        if busy_device():
            # A copy may not have filled it yet.
            weights = [(name, weight) for name, weight in weights if not weight.is_pinned()]
        if self._masks is None:
            self._masks = {name for name, each in weights if _has_infinities_only(each)}
        return Extremes([each for each in weights if each[0] not in self._masks])

    def _layout_of(self, parts: list[LivePart], items: list[Items]) -> int:
        """Its id. Each layout is sent once, since its names take far more room than the digests."""
        varying = self.inventory.changed_by_forward
        names = [(part.owner, part.kind, part.group) for part in parts]
        signature = names, list(map(len, items)), len(varying)
        if signature != self._layout[0]:
            tensors = (local(each) for own in items for _, each in own if isinstance(each, torch.Tensor))
            self.bytes = sum(each.numel() * each.element_size() for each in tensors)
            described = [
                {
                    "owner": part.owner,
                    "kind": part.kind,
                    "group": part.group,
                    "items": [name for name, _ in own],
                    "changed_by_forward": bool(part.group) and (part.owner, part.group) in varying,
                    "unreadable": sum(value is UNREADABLE for _, value in own),
                }
                for part, own in zip(parts, items, strict=True)
            ]
            self._layout = signature, (number := zlib.crc32(ascii(described).encode()))
            if number not in self._sent:
                self._sent.add(number)
                self._link.event("layout", id=number, parts=described)
        return self._layout[1]


class Reading:
    def __init__(
        self, parts: list[LivePart], items: list[Items], layout: int, learning_rates: list[Any]
    ) -> None:
        self.parts, self.items, self.layout, self._learning_rates = parts, items, layout, learning_rates
        self._ends = list(itertools.accumulate((8 * len(each) for each in items), initial=0))
        self._digest = TensorDigest([value for own in items for _, value in own])
        self.must_wait = self._digest.must_wait
        #: Gives each variable's value and its tensors' digests, if they were read.
        self.variables: Callable[[], dict[str, tuple[str, str]]] = dict
        self.left_out: list[str] = []

    def values(self) -> dict[str, str]:
        return {name: value for name, (value, _) in self.variables().items()}

    def by_part(self) -> list[str]:
        """For each part, the digests of its items."""
        each = self._digest.each()
        return [each[start:end] for start, end in itertools.pairwise(self._ends)]

    def state(self, by_part: list[str]) -> Fields | None:
        """Of the inner optimizers and their parameters, or None if nothing is trained."""
        kinds: dict[str, list[str]] = {"parameters": [], "optimizer": []}
        for part, digests in zip(self.parts, by_part, strict=True):
            kinds.get(part.kind, []).append(digests)
        if not (kinds["optimizer"] or kinds["parameters"]):
            return None
        # Sorted, since a healer may have built its optimizers anew, in another order.
        return {kind: combined("".join(sorted(found))) for kind, found in kinds.items()} | {
            "learning_rates": list(map(arrived, self._learning_rates))
        }

    def fields(self) -> Fields:
        """`state` and `held`."""
        by_part = self.by_part()
        held = {"layout": self.layout, "items": "".join(by_part), "variables": self.values()}
        return {"state": self.state(by_part), "held": held | {"left_out": self.left_out[:_MOST_LEFT_OUT]}}

    def compared_with(self, contents: matching.Snapshot) -> Callable[[], Fields]:
        """Returns what gives `fields`, in which `held` says of each item if it is among those contents."""
        live = matching.Snapshot([item for own in self.items for item in own], self._digest)

        def fields() -> Fields:
            found = self.fields()
            held = found["held"]
            held["found"], held["unmatched"] = matching.find(self.parts, self.items, live, contents)
            held["found_variables"], held["absent"] = matching.find_variables(
                self.variables(), live, contents
            )
            return found

        return fields


class Extremes:
    """The least and the greatest of each weight tensor. Unlike a sum, they cannot overflow."""

    def __init__(self, weights: list[tuple[str, Any]]) -> None:
        self._names = [name for name, _ in weights]
        with torch.no_grad():
            ends = [end for _, weight in weights for end in torch.aminmax(weight)]
        #: The indexes of the ends on each device.
        self._indexes: dict[torch.device, list[int]] = {}
        for index, end in enumerate(ends):
            self._indexes.setdefault(end.device, []).append(index)
        self._ends = Copies(torch.stack([ends[index] for index in own]) for own in self._indexes.values())

    def first_not_finite(self) -> str:
        not_finite = [
            index
            for indexes, ends in zip(self._indexes.values(), self._ends.result(), strict=True)
            for index, end in zip(indexes, ends.tolist(), strict=True)
            if not math.isfinite(end)
        ]
        return self._names[min(not_finite) // 2] if not_finite else ""


def _has_infinities_only(weight: Any) -> bool:
    """And no NaN, which would be both of its ends. `isinf` would take more memory than the weight itself."""
    return any(map(math.isinf, torch.aminmax(weight.detach())))
