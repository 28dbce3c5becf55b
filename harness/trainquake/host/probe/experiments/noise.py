"""Pins a job's noise: whenever it draws random numbers in training, no generator's state decides them.

Two runs then match however many numbers each has drawn before. Noise is what a job draws again and again.
What it draws only as it starts, such as a frozen layer or a split of its data, is state, and is left alone.
"""

from __future__ import annotations

import atexit
import functools
import os
import random
import re
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from trainquake.host.probe import imports
from trainquake.host.probe.experiments import entropy
from trainquake.host.probe.experiments.seeds import Seeds
from trainquake.host.protocol.settings import SETTINGS

_DRAWS = re.compile(
    r"rand|normal_?$|uniform|bernoulli|nomial|dropout|poisson|exponential|geometric|cauchy|gumbel|rrelu"
    r"|standard_gamma|dirichlet"
)
_NOT_DRAWS = ("seed", "getstate", "setstate", "get_state", "set_state", "spawn")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)

#: A generator's functions that get, set and seed its state.
_Handle = tuple[Callable[[], Any], Callable[[Any], Any], Callable[[int], Any]]


class PinnedNoise:
    def __init__(self) -> None:
        self.seeds = Seeds()
        self._lines = set(SETTINGS.experiment.noise_lines)
        #: The lines that drew before the first pass and were not pinned, and those to be reported.
        self._drew_at_the_start: set[str] = set()
        self._news: dict[str, bool] = {}
        self._is_training = False
        self._lock, self._is_drawing = threading.RLock(), False
        os.register_at_fork(after_in_child=self._reset_lock)
        torch._C._push_on_torch_function_stack(_TorchDraws(self))
        atexit.register(_let_collectives_go)
        self._pin_methods(random.Random, _python_handle)
        _bind_again(random, vars(random)["_inst"])
        imports.after("numpy.random", self._pin_numpy)

    def pass_begins(self) -> None:
        """Compiled and fused kernels draw where no function can be seen to."""
        self._is_training = True
        self.seeds.pass_begins()
        entropy.seed_torch(self.seeds.usual)

    def take_news(self) -> dict[str, bool]:
        """Each line that has begun to draw in training, and whether it had drawn at the start too."""
        news, self._news = self._news, {}
        return news

    def draw(self, function: Callable[[], Any], caller: FrameType, handles: list[_Handle]) -> Any:
        line = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        with self._lock:
            was_drawing, self._is_drawing = self._is_drawing, True
            pinned = handles if not was_drawing and self._is_noise(caller, line) else []
            states = [get_state() for get_state, _, _ in pinned]
            try:
                if not pinned:
                    return function()
                number = self.seeds.next_for(line)
                for _, _, seed in pinned:
                    seed(number)
                self.seeds.has_drawn(line, drawn := function())
                return drawn
            finally:
                self._is_drawing = was_drawing
                for (_, set_state, _), state in zip(pinned, states, strict=True):
                    set_state(state)

    def _is_noise(self, caller: FrameType, line: str) -> bool:
        file = caller.f_code.co_filename
        if file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file:
            # As for a temporary name.
            return False
        if line not in self._lines and not torch.utils.data.get_worker_info():
            if not self._is_training:
                self._drew_at_the_start.add(line)
                return False
            self._lines.add(line)
            self._news[line] = line in self._drew_at_the_start
        return True

    def _reset_lock(self) -> None:
        self._lock, self._is_drawing = threading.RLock(), False

    def _pin_methods(self, kind: type, handle: Callable[[Any], _Handle]) -> None:
        def pinned(method: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(method)
            def draw(generator: Any, *args: Any, **kwargs: Any) -> Any:
                is_seedable = not isinstance(generator, random.SystemRandom)
                handles = [handle(generator)] if is_seedable else []
                return self.draw(lambda: method(generator, *args, **kwargs), sys._getframe(1), handles)

            return draw

        for name in dir(kind):
            if name[0] != "_" and name not in _NOT_DRAWS and callable(getattr(kind, name)):
                setattr(kind, name, pinned(getattr(kind, name)))

    def _pin_numpy(self) -> None:
        """Its classes cannot be changed, so subclasses take their names."""
        module = sys.modules["numpy.random"]
        shared, make = module.mtrand._rand, module.default_rng
        for name, handle in (("RandomState", _legacy_handle), ("Generator", _numpy_handle)):
            subclass = _StandsForItsBase(name, (getattr(module, name),), {"__module__": module.__name__})
            self._pin_methods(subclass, handle)
            setattr(module, name, subclass)
        vars(module)["default_rng"] = lambda seed=None: module.Generator(make(seed).bit_generator)
        _bind_again(module, shared, module.RandomState)


class _StandsForItsBase(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1])


class _TorchDraws(torch.overrides.TorchFunctionMode):
    def __init__(self, noise: PinnedNoise) -> None:
        super().__init__()
        self._noise = noise

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not _DRAWS.search(getattr(function, "__name__", "")):
            return function(*args, **kwargs)
        caller = sys._getframe(1)
        while caller.f_back and caller.f_globals.get("__name__") in (
            "torch.overrides",
            "torch.utils._device",
        ):
            caller = caller.f_back
        generators = [kwargs.get("generator") or torch.default_generator]
        if torch.cuda.is_initialized() and not kwargs.get("generator"):
            generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        handles: list[_Handle] = [(each.get_state, each.set_state, each.manual_seed) for each in generators]
        return self._noise.draw(lambda: function(*args, **kwargs), caller, handles)


def _let_collectives_go() -> None:
    """Gloo's threads hold the torch function mode, and abort if they drop it while Python shuts down."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        time.sleep(0.2)


def _bind_again(module: Any, shared: Any, kind: type = random.Random) -> None:
    """A module's functions are methods of its shared generator, which were bound before they were pinned."""
    for name in dir(kind):
        if name[0] != "_" and name not in _NOT_DRAWS and callable(getattr(module, name, None)):
            setattr(module, name, getattr(kind, name).__get__(shared))


def _python_handle(generator: Any) -> _Handle:
    return generator.getstate, generator.setstate, generator.seed


def _legacy_handle(generator: Any) -> _Handle:
    return generator.get_state, generator.set_state, generator.seed


def _numpy_handle(generator: Any) -> _Handle:
    bits = generator.bit_generator
    set_state = functools.partial(setattr, bits, "state")
    return lambda: bits.state, set_state, lambda number: set_state(type(bits)(number).state)
