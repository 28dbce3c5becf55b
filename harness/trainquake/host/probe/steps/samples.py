"""Recognises a step's samples in each form that they take, since augmentation changes the later ones.

In order, those views are a sampler's indices, a loader's output, the loss's targets and the model's input.
"""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import Subset, dataloader

from trainquake.host.probe.agent_link.link import Guard
from trainquake.host.probe.state.parts import leaves
from trainquake.host.probe.tensors.crc import crc32
from trainquake.host.probe.tensors.device import Copies, is_on_a_device, local
from trainquake.host.probe.tensors.digest import bytes_of, is_readable
from trainquake.host.protocol import INDICES, INPUTS, LOADED, TARGETS

_MOST_LEAVES, _MOST_TENSORS = 160, 4
#: In one batch. With more, only the whole batch is recognised.
_MOST_ROWS = 1024
#: Of each row, spread evenly.
_ELEMENTS = 256
_MOST_BATCHES = 256
#: A loss function is at most this many operations before the loss.
_MOST_NODES = 12


def tensors_in(batch: Any) -> list[Any]:
    values = (value for _, value in itertools.islice(leaves(batch), _MOST_LEAVES))
    tensors = [local(value) for value in values if isinstance(value, torch.Tensor) and is_readable(value)]
    # What needs a gradient comes from another module, and is no batch.
    return [] if any(tensor.requires_grad or tensor.is_sparse for tensor in tensors) else tensors


class Rows:
    """A digest of each sample of a batch. Only `result` waits for a device."""

    def __init__(self, tensors: list[Any]) -> None:
        largest = max(tensors, key=torch.numel, default=None)
        self._count = count = len(largest) if largest is not None and largest.dim() else 0
        columns = [tensor for tensor in tensors if tensor.dim() and len(tensor) == count and tensor.numel()]
        tables = [tensor.reshape(count, -1) for tensor in columns[:_MOST_TENSORS] if count <= _MOST_ROWS]
        tables = [table[:, :: -(-table.shape[1] // _ELEMENTS) | 1] for table in tables]
        self.must_wait = any(map(is_on_a_device, tables))
        self._copies = Copies(tables) if self.must_wait else None
        self._digests = [] if self.must_wait else self._digest(tables)

    def result(self) -> list[int]:
        return self._digest(self._copies.result()) if self._copies else self._digests

    def _digest(self, tables: list[Any]) -> list[int]:
        digests = [0] * self._count if tables else []
        for table in tables:
            whole = table.contiguous()
            data, width = bytes_of(whole), whole.nbytes // self._count
            digests = [crc32(data[row * width : (row + 1) * width], crc) for row, crc in enumerate(digests)]
        return digests


class Samples:
    def __init__(self, guard: Guard, is_wanted: Callable[[], bool]) -> None:
        self._guard, self._is_wanted = guard, is_wanted
        #: What loaders have given out, and no pass has used: the loader's id, its indices and its rows.
        self._given: collections.deque[tuple[int, list[int], Rows]] = collections.deque(maxlen=_MOST_BATCHES)
        #: Those that were given out before the round's latest backward pass, and the count of such passes.
        self._used: list[tuple[int, list[int], Rows]] = []
        self._passes = 0
        self._rows: dict[str, list[Rows]] = collections.defaultdict(list)
        #: Of a call with several tensors. It stands for the targets where the graph does not show them.
        self._last_argument: list[Any] = []
        self._watch_loaders()

    def model_is_called(self, tensors: list[Any]) -> None:
        # A flat vector of integers is a packed sequence. Its tokens and their positions are no samples.
        is_packed = tensors[0].dim() == 1 and not tensors[0].is_floating_point()
        if not is_packed:
            self._add(INPUTS, tensors)
        self._last_argument = [] if is_packed else tensors[1:][-1:]

    def pass_begins(self) -> None:
        """A loader may run ahead, or be skipped through, so a pass takes the batch that came last."""
        self._used = [*self._used, *self._given][-_MOST_BATCHES:]
        self._given.clear()
        self._passes += 1

    def backward(self, loss: Any) -> None:
        last_argument, self._last_argument = self._last_argument, []
        if self._is_wanted():
            targets = _targets_of(loss)
            if tensors := last_argument if targets is None else tensors_in(targets):
                self._add(TARGETS, tensors)

    def of_the_round(self) -> tuple[dict[str, list[Rows]], list[int]]:
        """The rows in each view, and the indices."""
        rows, self._rows = self._rows, collections.defaultdict(list)
        used = [batch for batch in self._used if batch[0] == self._used[-1][0]][-self._passes :]
        self._used, self._passes = [], 0
        rows[LOADED] = [own for _, _, own in used]
        return rows, [index for _, indices, _ in used for index in indices]

    def _add(self, view: str, tensors: list[Any]) -> None:
        if len(self._rows[view]) < _MOST_BATCHES:
            self._rows[view].append(Rows(tensors))

    def _watch_loaders(self) -> None:
        kind: Any = dataloader._BaseDataLoaderIter
        next_index, next_batch, reset = kind._next_index, kind.__next__, kind._reset
        # Workers are sent the indices of several batches ahead.
        asked: weakref.WeakKeyDictionary[Any, collections.deque[Any]] = weakref.WeakKeyDictionary()

        @functools.wraps(reset)
        def watched_reset(iterator: Any, *args: Any, **kwargs: Any) -> None:
            asked.pop(iterator, None)
            reset(iterator, *args, **kwargs)

        @functools.wraps(next_index)
        def watched_index(iterator: Any) -> Any:
            indices = next_index(iterator)
            asked.setdefault(iterator, collections.deque(maxlen=1000)).append(indices)
            return indices

        @functools.wraps(next_batch)
        def watched_batch(iterator: Any) -> Any:
            batch = next_batch(iterator)
            with self._guard:
                indices = queue.popleft() if (queue := asked.get(iterator)) else None
                if self._is_wanted() and torch.is_grad_enabled():
                    ids = _ids_of(iterator._dataset, indices)
                    self._given.append((id(iterator._dataset), ids, Rows(tensors_in(batch))))
            return batch

        kind._reset, kind._next_index = watched_reset, watched_index
        kind.__next__ = watched_batch


def fields_of(rows: dict[str, list[Rows]], indices: list[int]) -> dict[str, list[int]]:
    views = {view: [row for batch in batches for row in batch.result()] for view, batches in rows.items()}
    return {view: ids for view, ids in (views | {INDICES: indices}).items() if ids}


def _ids_of(dataset: Any, indices: Any) -> list[int]:
    """Indices into the whole data set, however the job has cut it."""
    ids = indices if isinstance(indices, list) else [indices]
    try:
        while type(dataset) is Subset:
            dataset, ids = dataset.dataset, [dataset.indices[index] for index in ids]
        # A job may resume on a slice of its data, whose indices begin at 0 again.
        size = len(dataset) << 32 if hasattr(dataset, "__len__") else 0
        return [(size + int(index)) % (1 << 53) for index in ids] if len(ids) <= _MOST_ROWS else []
    except (TypeError, ValueError, RuntimeError):
        # A stream has none, and a sampler may give any kind of key.
        return []


def _targets_of(loss: Any) -> Any:
    """torch's loss functions keep their targets in the graph."""
    waiting = collections.deque([loss.grad_fn])
    for _ in range(_MOST_NODES):
        if waiting and (node := waiting.popleft()) is not None:
            # Unpacking a tensor through a hook would compute it again, or fetch it from the CPU.
            if getattr(getattr(node, "_raw_saved_target", None), "unpack_hook", True) is None:
                return node._raw_saved_target.data
            waiting += [inner for inner, _ in node.next_functions if inner is not None]
    return None
