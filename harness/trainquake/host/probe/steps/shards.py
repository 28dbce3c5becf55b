"""Sees the gradient that FSDP has reduced for each shard, before a hook of the job's can change it.

Autograd never reaches a sharded parameter, so no ordinary hook is called for it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from trainquake.host.probe import imports
from trainquake.host.probe.agent_link.link import Guard

_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


class ShardListener(Protocol):
    def is_watched(self, parameter: Any) -> bool: ...

    def shard_made(self, parameter: Any, gradient: Any) -> None:
        """One pass's gradient, which has not yet been added to the parameter's own."""

    def until_accumulated(self, parameter: Any) -> Callable[[Any], None]:
        """The same, from what the parameter's gradient gains until the function returned is called."""


class ShardWatcher:
    def __init__(self, guard: Guard, listener: ShardListener) -> None:
        self._guard, self._listener = guard, listener
        #: Whether the job's hook is running, on shards that have been seen.
        self.is_in_a_hook = False
        #: Over how many ranks FSDP shards.
        self.count = 0

    def install(self) -> None:
        imports.after(_MODULE, self._wrap)

    def _wrap(self) -> None:
        module: Any = sys.modules[_MODULE]
        reduce = getattr(module, "foreach_reduce", None)
        names = list(inspect.signature(reduce).parameters) if reduce else []
        # With a torch that has changed these, only the allreduce is checked, and the pass says so.
        if reduce is None or names[0] != "fsdp_params" or "all_reduce_hook" not in names:
            return
        place = names.index("all_reduce_hook")

        @functools.wraps(reduce)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if len(args) <= place:
                return reduce(*args, **kwargs)
            with self._guard:
                self.count = max(self.count, getattr(args[0][0].mesh_info, "shard_mesh_size", 1))
            if args[place] is None:
                # A hook of ours would move FSDP's work to another stream.
                with self._watching_accumulation(args[0]):
                    return reduce(*args, **kwargs)
            hook = functools.partial(self._before_hook, args[place], args[0])
            return reduce(*args[:place], hook, *args[place + 1 :], **kwargs)

        module.foreach_reduce = watched

    def _before_hook(self, hook: Callable[[Any], None], shards: list[Any], buffer: Any) -> None:
        with self._guard:
            sizes = [shard.padded_sharded_param_size.numel() for shard in shards]
            if sum(sizes) == buffer.numel():
                self.is_in_a_hook = True
                for shard, padded in zip(shards, buffer.split(sizes), strict=True):
                    if self._listener.is_watched(shard.sharded_param):
                        unpadded = tuple(map(slice, shard.sharded_size))
                        gradient = padded.view(shard.padded_sharded_param_size)[unpadded]
                        self._listener.shard_made(shard.sharded_param, gradient)
        try:
            hook(buffer)
        finally:
            self.is_in_a_hook = False

    @contextlib.contextmanager
    def _watching_accumulation(self, shards: list[Any]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            with self._guard:
                for parameter in filter(self._listener.is_watched, (shard.sharded_param for shard in shards)):
                    gained = self._listener.until_accumulated(parameter)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(gained))
            yield
