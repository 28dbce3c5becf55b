"""Reports a rank's share of the state in a form that can be compared across numbers of ranks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from trainquake.host.probe.state.inventory import Inventory
from trainquake.host.probe.tensors.device import local
from trainquake.host.probe.tensors.digest import is_readable
from trainquake.host.probe.tensors.sums import sums_of
from trainquake.host.protocol import VARIABLE_KIND, Fields

_NOT_SHARDED = ("random state", "learning rate", "scheduler", "gradient scaler")


def shards_of(inventory: Inventory) -> list[Fields]:
    """Each with the fields of an `events.Shard`. This waits for the device."""
    found = []
    for owner, kind, name, value in _items(inventory):
        fields: Fields = {"owner": owner, "kind": kind, "name": name}
        if isinstance(value, torch.Tensor) and is_readable(value) and value.dim():
            found.append(fields | sums_of(value)._asdict())
        elif isinstance(value, torch.Tensor) and is_readable(value) and local(value).numel():
            found.append(fields | {"number": repr(local(value).item()).removesuffix(".0")})
        elif isinstance(value, int | float):
            found.append(fields | {"number": repr(value).removesuffix(".0")})
    return found


def _items(inventory: Inventory) -> Iterator[tuple[str, str, str, Any]]:
    for part in inventory.parts():
        for name, value in part.read() if part.kind not in _NOT_SHARDED else ():
            yield part.owner, part.kind, name, value
    for name, variable in inventory.variables()[0].items():
        for index, value in enumerate(variable.tensors):
            if isinstance(value, torch.Tensor) and value.dim():
                yield name, VARIABLE_KIND, str(index), value
