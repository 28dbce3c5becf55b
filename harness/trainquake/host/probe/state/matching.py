"""Finds a trainer's live state in a state dict that it sends, receives or saves.

The dict may hold copies, under any keys. So each item is looked for by its name, and then by its bits.
"""

from __future__ import annotations

import collections
import itertools
import re
from typing import Any, NamedTuple

import torch

from trainquake.host.probe.state.parts import Items, LivePart, leaves, readable
from trainquake.host.probe.tensors.device import Number, arrived, local, number
from trainquake.host.probe.tensors.digest import TensorDigest
from trainquake.host.protocol import RANDOM_STATE_BYTES, Fields, combined

#: What is said of an item: the dict has it, has another value under its name, or lacks it.
EQUAL, OTHER_VALUE, ABSENT = "=", "~", "-"
_MOST_LEAVES = 100_000
_MOST_UNMATCHED, _MOST_KEYS = 20, 200
#: In bytes. What is no longer is one number, or a list of numbers that has been packed.
_NUMBER = 8


class Leaf(NamedTuple):
    #: Equal for equal bits. A scalar's has its name too, since any two counters may be equal.
    key: str
    size: int


Contents = dict[str, Leaf]


class Snapshot:
    """Named values as they are now. Only `leaves` and `contents` wait for a device."""

    def __init__(self, items: Items, digest: TensorDigest) -> None:
        self.names, self._digest = [name for name, _ in items], digest
        self._sizes = [local(value).numel() if isinstance(value, torch.Tensor) else -1 for _, value in items]
        #: In bytes, of each tensor or array that is more than one number. Otherwise 0.
        self.lengths = [
            size * value.element_size() if size > 1 else len(value) if type(value) is bytes else 0
            for (_, value), size in zip(items, self._sizes, strict=True)
        ]
        self._scalars = {
            index: number(value, _as_it_is) if size == 1 else value
            for index, ((_, value), size) in enumerate(zip(items, self._sizes, strict=True))
            if size == 1 or isinstance(value, int | float | str | Number)
        }

    def leaves(self) -> list[Leaf]:
        digests, found = self._digest.each(), []
        for index, (name, size) in enumerate(zip(self.names, self._sizes, strict=True)):
            if index in self._scalars:
                plain = arrived(self._scalars[index])
                found.append(Leaf(f"{name.rpartition('.')[2]}={plain!r}".removesuffix(".0"), 1))
            else:
                found.append(Leaf(f"{size}:{digests[8 * index : 8 * index + 8]}", size))
        return found

    def contents(self) -> Contents:
        return dict(zip(self.names, self.leaves(), strict=True))


def _as_it_is(value: Any) -> Any:
    return value


def snapshot_of(state: Any, as_it_is: bool = False) -> Snapshot:
    """Of a state dict. `as_it_is` is that of `TensorDigest`."""
    items = [(path, readable(value)) for path, value in itertools.islice(leaves(state), _MOST_LEAVES)]
    return Snapshot(items, TensorDigest((value for _, value in items), as_it_is))


def find(parts: list[LivePart], items: list[Items], held: Snapshot, state: Snapshot) -> tuple[str, list[str]]:
    """A character for each item that is `held`, and the keys of the state dict that are no item's."""
    names = [(part.owner, name) for part, own in zip(parts, items, strict=True) for name, _ in own]
    live, contents = held.leaves(), state.contents()
    prefixes = _prefixes(dict(zip(names, live, strict=True)), contents)
    paths = [prefixes[owner] + name if owner in prefixes else None for owner, name in names]
    named = set(paths)
    elsewhere = {leaf.key for path, leaf in contents.items() if path not in named}
    found = []
    for path, leaf in zip(paths, live, strict=True):
        if path in contents and contents[path].size == leaf.size:
            found.append(EQUAL if contents[path].key == leaf.key else OTHER_VALUE)
        else:
            found.append(EQUAL if leaf.key in elsewhere else ABSENT)
    keys = {leaf.key for leaf in live}
    # An owner's other keys are its settings, such as an optimizer's betas.
    owned = tuple(filter(None, prefixes.values()))
    unmatched = [
        path
        for path, leaf in contents.items()
        if path not in named and leaf.key not in keys and not (leaf.size == 1 and path.startswith(owned))
    ]
    tops = dict.fromkeys(path.partition(".")[0][:60] for path in unmatched)
    return "".join(found), list(tops)[:_MOST_UNMATCHED]


def _prefixes(live: dict[tuple[str, str], Leaf], contents: Contents) -> dict[str, str]:
    """For each owner, the place in the dict that has most of its values under their names."""
    owners = collections.defaultdict(list)
    for owner, name in live:
        owners[name].append(owner)
    votes: collections.Counter[tuple[str, str]] = collections.Counter()
    for path, leaf in contents.items():
        words = path.split(".")
        for start in range(len(words)):
            name = ".".join(words[start:])
            for owner in owners.get(name, ()):
                is_its_name = owner.rpartition(".")[2] in words[:start]
                # Bytes, such as a generator's state, outweigh the names of all of their owner's items.
                weight = 10 if leaf.size < 0 else 0 if name.isdigit() else 2
                is_equal = live[owner, name].key == leaf.key
                votes[owner, path.removesuffix(name)] += weight * is_equal + is_its_name
    found: dict[str, str] = {}
    for (owner, prefix), _ in (+votes).most_common():
        if owner not in found and prefix not in found.values():
            found[owner] = prefix
    return found


def find_variables(
    variables: dict[str, tuple[str, str]], held: Snapshot, state: Snapshot
) -> tuple[list[str], list[str]]:
    """The variables that the state dict has, and its keys with a tensor that the trainer holds nowhere."""
    contents = state.contents()
    keys = {leaf.key for leaf in contents.values()}
    tensors = {leaf.key[-8:] for leaf in contents.values() if leaf.size != 1}
    everywhere, found = {leaf.key[-8:] for leaf in held.leaves()}, []
    for name, (value, digests) in variables.items():
        own = set(re.findall("." * 8, digests))
        everywhere |= own
        if own <= tensors if own else f"{name.rpartition('.')[2]}={value}".removesuffix(".0") in keys:
            found.append(name)
    absent = (path for path, leaf in contents.items() if leaf.size > 1 and leaf.key[-8:] not in everywhere)
    return found, list(dict.fromkeys(path.partition(".")[0][:60] for path in absent))[:_MOST_UNMATCHED]


def summary(state: Snapshot, noise: set[str]) -> Fields:
    """A digest of a state dict's tensors, and one of its numbers, under each key and each key below that.

    `noise` has the digests of the generators' states, which are left out.
    """
    groups: dict[str, dict[str, list[str]]] = {"tensors": {}, "numbers": {}}
    for path, leaf, length in zip(state.names, state.leaves(), state.lengths, strict=True):
        if leaf.key[-8:] not in noise and length not in RANDOM_STATE_BYTES:
            own = groups["tensors" if length > _NUMBER else "numbers"]
            words = path.split(".")[:2]
            key = ".".join(words[:1] if words[-1].isdigit() else words)[:60]
            own.setdefault(key if key in own or len(own) < _MOST_KEYS else "", []).append(leaf.key)
    return {kind: {key: _one_of(leaves) for key, leaves in own.items()} for kind, own in groups.items()}


def _one_of(keys: list[str]) -> str:
    """A single number stands as it is."""
    value = keys[0].rpartition("=")[2]
    is_plain = len(keys) == 1 and re.fullmatch(r"[-+.\de]+|-?inf", value)
    return value if is_plain else "#" + combined(" ".join(sorted(keys)))
