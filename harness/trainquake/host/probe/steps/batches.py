"""Recognises batches by what a model is called with, and sees which buffers its forward pass changes."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch

from trainquake.host.probe.agent_link.link import Guard
from trainquake.host.probe.state import objects
from trainquake.host.probe.state.inventory import Inventory
from trainquake.host.probe.state.parts import LivePart
from trainquake.host.probe.state.paths import is_users
from trainquake.host.probe.steps.samples import Rows, Samples, fields_of, tensors_in
from trainquake.host.probe.tensors import graphs
from trainquake.host.probe.tensors.digest import TensorDigest
from trainquake.host.protocol import Fields

_MOST_INPUTS = 16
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
    rows: dict[str, list[Rows]]
    indices: list[int]

    @property
    def must_wait(self) -> bool:
        rows = (batch for batches in self.rows.values() for batch in batches)
        return any(digest.must_wait for digest in self.digests) or any(batch.must_wait for batch in rows)

    def fields(self) -> Fields:
        # Two checksums make collisions rare among millions of batches.
        ids = (hash(tuple(bytes.fromhex(digest.each()))) & (1 << 53) - 1 for digest in self.digests)
        found = {"batches": list(dict.fromkeys(ids)), "views": fields_of(self.rows, self.indices)}
        return {name: value for name, value in found.items() if value}


class Batches:
    def __init__(self, inventory: Inventory, guard: Guard, pass_begins: Callable[[], None]) -> None:
        self._inventory, self._guard, self._pass_begins = inventory, guard, pass_begins
        #: Off once the trainer records sample ids itself.
        self.wanted = True
        #: Called before each forward pass in training mode. With it, no other pass is looked at.
        self.before_forward: Callable[[], None] | None = None
        self.samples = Samples(guard, lambda: self.wanted)
        self._awaits_a_call = False
        self._inside = threading.local()
        self._digests: list[TensorDigest] = []
        self._passes = self._depth = 0
        #: Called before a compiled function that is given a batch.
        self.compiled_pass_begins: Callable[[], None] = lambda: None
        #: Whether a model has been seen to be called since the last backward pass.
        self._has_passed = False
        self._watch_compiled_functions()

    def watch_models(self) -> None:
        roots = self._inventory.objects.outermost_modules()
        # DataParallel would copy a watcher to its replicas.
        roots = [each for each in roots if not isinstance(each, torch.nn.DataParallel)]
        modules = [each for root in roots for each in objects.unwrapped(root)]
        lists = (each for each in modules if isinstance(each, torch.nn.ModuleList | torch.nn.ModuleDict))
        modules += [child for each in lists for child in objects.children(each).values()]
        for _ in range(self._depth):
            modules += [child for each in modules for child in objects.children(each).values()]
        for module in modules:
            self._watch(module)

    def _watch(self, module: Any) -> bool:
        """Returns whether it is trained. Its optimizer may hold copies of its weights, as in DeepSpeed."""
        weights = (each for inner in objects.tree(module).values() for each in inner._parameters.values())
        if not any(each is not None and each.requires_grad for each in weights):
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
                    if not isinstance(module, torch.nn.DataParallel) and self._watch(module):
                        torch.nn.Module.__call__ = usual  # type: ignore[method-assign]
                        self.watch_models()
            return usual(module, *args, **kwargs)

        torch.nn.Module.__call__ = call  # type: ignore[method-assign]

    def backward(self, loss: Any) -> None:
        """If no model has been called by now, it is new, or the trainer calls only its parts."""
        if not self._passes and self._depth < 3 and self._inventory.trained():
            self.watch_models()
            self._depth += 1
        if not self._has_passed:
            self.samples.pass_begins()
        self._has_passed = False
        self.samples.backward(loss)

    def of_the_round(self) -> RoundBatches:
        digests, self._digests = self._digests, []
        rows, indices = self.samples.of_the_round()
        return RoundBatches(digests, rows, indices) if self.wanted else RoundBatches([], {}, [])

    def _watch_compiled_functions(self) -> None:
        """A model's call cannot be seen inside one, so the function's arguments stand for its batch."""
        compile_ = torch.compile

        @functools.wraps(compile_)
        def watched_compile(function: Any = None, **options: Any) -> Any:
            if function is None:
                return functools.partial(watched_compile, **options)
            compiled = compile_(function, **options)
            if not isinstance(function, FunctionType) or not is_users(function.__code__.co_filename):
                return compiled

            @functools.wraps(compiled)
            def call(*args: Any, **kwargs: Any) -> Any:
                if not torch.compiler.is_compiling():
                    self._compiled_function_is_called(args, kwargs)
                return compiled(*args, **kwargs)

            return call

        vars(torch)["compile"] = watched_compile

    def _compiled_function_is_called(self, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled() and not (self._passes or graphs.is_capturing() or _is_traced()):
            with self._guard:
                values = [each for each in (*args, *kwargs.values()) if not isinstance(each, torch.nn.Module)]
                if batch := self._batch_in(values):
                    self.compiled_pass_begins()
                    self._see_batch(batch)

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
            self._pass_begins()
            parts = self._inventory.parts()
            if batch := self._batch_in((args, kwargs)):
                self._see_batch(batch)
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
                self._pass_begins()

    def _after_replay(self, batch: list[Any]) -> None:
        if not getattr(self._inside, "call", False):
            with self._guard:
                if batch:
                    self._see_batch(batch)
                self._passed()

    def _passed(self) -> None:
        self._passes += 1

    def _batch_in(self, arguments: Any) -> list[Any]:
        return tensors_in(arguments) if self.wanted else []

    def _see_batch(self, tensors: list[Any]) -> None:
        if len(self._digests) >= _MOST_IN_A_ROUND:
            return
        flat = [each.reshape(-1) for each in tensors[:_MOST_INPUTS]]
        self._digests.append(
            TensorDigest(half for each in flat for half in (each[: len(each) // 2], each[len(each) // 2 :]))
        )
        self.samples.model_is_called(tensors)
        if not self._has_passed:
            self._has_passed = True
            self.samples.pass_begins()

    def _mark(self, part: LivePart) -> object:
        values = [value for _, value in part.read()]
        if self._passes < _CLOSELY_WATCHED:
            return TensorDigest(values).each()
        return [
            (id(each), each._version)
            for each in values
            if isinstance(each, torch.Tensor) and not each.is_inference()
        ]


def _is_traced() -> bool:
    """While torch records a graph, tensors may be stand-ins, and nothing may wait for the device."""
    return bool(
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )
