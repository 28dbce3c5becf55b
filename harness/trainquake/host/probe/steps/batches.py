"""Recognises batches by what a model is called with, and sees which buffers its forward pass changes."""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from trainquake.host.probe.agent_link.link import Guard
from trainquake.host.probe.state import objects
from trainquake.host.probe.state.inventory import Inventory
from trainquake.host.probe.state.parts import LivePart, leaves
from trainquake.host.probe.tensors import graphs
from trainquake.host.probe.tensors.device import local
from trainquake.host.probe.tensors.digest import TensorDigest, digest, is_readable
from trainquake.host.protocol import Fields

_MOST_INPUTS = 16
_MOST_ROWS = 256
_MOST_IN_A_ROUND = 10_000
#: In this many passes buffers are compared by their bits. Later, only by what torch counts as a change.
_CLOSELY_WATCHED = 2


class _Watcher:
    """Takes the place that `Module.compile` uses. Unlike a hook, it is never pickled, copied or traced."""

    def __init__(self, module: Any, around: Callable[..., Any]) -> None:
        self._module, self._around = weakref.ref(module), around
        self._compiled = vars(module).get("_compiled_call_impl")
        vars(module)["_compiled_call_impl"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._compiled or type(module := self._module())._call_impl.__get__(module)  # type: ignore[union-attr]
        if torch.compiler.is_compiling():
            return call(*args, **kwargs)
        return self._around(self._module(), call, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class RoundBatches(NamedTuple):
    digests: list[TensorDigest]
    drawn: bool
    rows: list[int]

    @property
    def must_wait(self) -> bool:
        return any(digest.must_wait for digest in self.digests)

    def fields(self) -> Fields:
        if not self.digests:
            return {}
        # Two checksums make collisions rare among millions of batches.
        ids = (hash(tuple(bytes.fromhex(digest.each()))) & (1 << 53) - 1 for digest in self.digests)
        found: Fields = {"batches": list(dict.fromkeys(ids)), "drawn": self.drawn}
        if self.rows:
            found["rows"] = self.rows
        return found


class Batches:
    def __init__(self, inventory: Inventory, guard: Guard, about_to_train: Callable[[], None]) -> None:
        self._inventory, self._guard, self._about_to_train = inventory, guard, about_to_train
        #: Off once the trainer records sample ids itself.
        self.wanted = True
        #: Called before each forward pass in training mode. With it, no other pass is looked at.
        self.before_forward: Callable[[], None] | None = None
        #: `trainquake resume` finds the end of an epoch by the samples that come again.
        self._rows: list[int] | None = [] if "TRAINQUAKE_ROWS" in os.environ else None
        self._awaits_a_call = False
        self._inside = threading.local()
        self._digests: list[TensorDigest] = []
        self._passes = self._depth = 0
        self._random_state: object = None
        self._drawn = False

    def watch_models(self) -> None:
        trained = set(map(id, self._inventory.optimizers.parameters()))
        roots = self._inventory.objects.outermost_modules()
        # DataParallel would copy a watcher to its replicas.
        roots = [each for each in roots if not isinstance(each, torch.nn.DataParallel)]
        modules = [each for root in roots for each in objects.unwrapped(root)]
        lists = (each for each in modules if isinstance(each, torch.nn.ModuleList | torch.nn.ModuleDict))
        modules += [child for each in lists for child in objects.children(each).values()]
        for _ in range(self._depth):
            modules += [child for each in modules for child in objects.children(each).values()]
        for module in modules:
            self._watch(module, trained)

    def _watch(self, module: Any, trained: set[int]) -> bool:
        """Returns whether it has any of those weights."""
        weights = (id(each) for inner in objects.tree(module).values() for each in inner._parameters.values())
        if trained.isdisjoint(weights):
            return False
        if not isinstance(vars(module).get("_compiled_call_impl"), _Watcher):
            _Watcher(module, self._around)
        return True

    def watch_first_call(self) -> None:
        """Watch the models from the moment that one is first called for training, however it is wrapped."""
        if self._awaits_a_call or self._passes:
            return
        self._awaits_a_call, usual = True, torch.nn.Module.__call__

        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and torch.is_grad_enabled() and module.training:
                with self._guard:
                    trained = set(map(id, self._inventory.optimizers.parameters()))
                    if not isinstance(module, torch.nn.DataParallel) and self._watch(module, trained):
                        torch.nn.Module.__call__ = usual  # type: ignore[method-assign]
                        self.watch_models()
            return usual(module, *args, **kwargs)

        torch.nn.Module.__call__ = call  # type: ignore[method-assign]

    def backward(self) -> None:
        """If no model has been called by now, it is new, or the trainer calls only its parts."""
        if not self._passes and self._depth < 3:
            self.watch_models()
            self._depth += 1

    def of_the_round(self) -> RoundBatches:
        digests, drawn, self._digests, self._drawn = self._digests, self._drawn, [], False
        if not (digests and self.wanted):
            return RoundBatches([], False, [])
        rows: list[int] = []
        if self._rows:
            rows, self._rows = self._rows[:_MOST_ROWS], []
        return RoundBatches(digests, drawn, rows)

    def _around(self, module: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        inside = self._inside
        is_evaluation = not torch.is_grad_enabled() or (self.before_forward and not module.training)
        if getattr(inside, "call", False) or is_evaluation:
            return call(*args, **kwargs)
        if graphs.is_capturing():
            return self._around_capture(call, args, kwargs)
        if _is_traced():
            return call(*args, **kwargs)
        if self.before_forward:
            self.before_forward()
        before: list[tuple[LivePart, object]] = []
        with self._guard:
            self._about_to_train()
            parts = self._inventory.parts()
            if batch := self._batch_in((args, kwargs)):
                self._see_batch(batch)
                self._see_draws()
            changed = self._inventory.changed_by_forward
            before = [
                (part, self._mark(part))
                for part in parts
                if part.group and (part.owner, part.group) not in changed
            ]
        inside.call = True
        try:
            return call(*args, **kwargs)
        finally:
            inside.call = False
            with self._guard:
                changes = [(part.owner, part.group) for part, mark in before if self._mark(part) != mark]
                self._inventory.changed_by_forward.update(changes)
                self._passed()

    def _around_capture(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        graphs.before_launch(self._before_replay)
        with self._guard:
            graphs.after_launch(self._after_replay, self._batch_in((args, kwargs)))
        self._inside.call = True
        try:
            return call(*args, **kwargs)
        finally:
            self._inside.call = False

    def _before_replay(self) -> None:
        # A model of `make_graphed_callables` replays its graph inside a call that has been seen.
        if not getattr(self._inside, "call", False):
            if self.before_forward:
                self.before_forward()
            with self._guard:
                self._about_to_train()
                self._see_draws()

    def _after_replay(self, batch: list[Any]) -> None:
        if not getattr(self._inside, "call", False):
            with self._guard:
                if batch:
                    self._see_batch(batch)
                self._passed()

    def _passed(self) -> None:
        self._passes += 1
        self._random_state = self.wanted and _random_state(self._inventory.parts())

    def _batch_in(self, arguments: Any) -> list[Any]:
        if not self.wanted:
            return []
        values = (value for _, value in itertools.islice(leaves(arguments), 10 * _MOST_INPUTS))
        tensors = [local(each) for each in values if isinstance(each, torch.Tensor) and is_readable(each)]
        # What needs a gradient comes from another module, and is no batch.
        return [] if any(each.requires_grad or each.is_sparse for each in tensors) else tensors

    def _see_batch(self, tensors: list[Any]) -> None:
        if len(self._digests) >= _MOST_IN_A_ROUND:
            return
        flat = [each.reshape(-1) for each in tensors[:_MOST_INPUTS]]
        self._digests.append(
            TensorDigest(half for each in flat for half in (each[: len(each) // 2], each[len(each) // 2 :]))
        )
        if self._rows is not None and (largest := max(tensors, key=torch.numel)).dim():
            self._rows += [int(digest([row]), 16) for row in largest[:_MOST_ROWS].cpu()]

    def _see_draws(self) -> None:
        if self.wanted:
            self._drawn |= self._random_state not in (None, _random_state(self._inventory.parts()))

    def _mark(self, part: LivePart) -> object:
        values = [value for _, value in part.read()]
        if self._passes < _CLOSELY_WATCHED:
            return TensorDigest(values).each()
        return [
            (id(each), each._version)
            for each in values
            if isinstance(each, torch.Tensor) and not each.is_inference()
        ]


def _random_state(parts: list[LivePart]) -> str:
    return TensorDigest(
        value for part in parts if part.kind == "random state" for _, value in part.read()
    ).each()


def _is_traced() -> bool:
    """While torch records a graph, tensors may be stand-ins, and nothing may wait for the device."""
    return bool(
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )
