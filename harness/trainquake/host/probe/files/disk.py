"""Sees a trainer save and load checkpoints: torch's own, its distributed ones, safetensors and pickles."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from trainquake.host.probe import imports
from trainquake.host.protocol import BUCKET_ENDPOINT

#: Gets the state, the file's name, and whether it is written after the call returns. What it returns,
#: if anything, is called with the result when the call has succeeded.
Saving = Callable[[Any, str, bool], Callable[[Any], None] | None]
#: A data loader may load a file for every sample.
_MOST_REPORTS = 50


def _replace(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """Once that module is imported. `wrapper` gets the original as its first argument."""

    def replace() -> None:
        original = getattr(sys.modules[module], name)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        # Under its defining module's name too, or it could not be pickled for a data loader's workers.
        for place in (module, original.__module__):
            setattr(sys.modules[place], name, wrapped)

    imports.after(module, replace)


def _file_name(file: Any) -> str:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.fsdecode(name) if isinstance(name, str | os.PathLike) else ""


def real_path(file: str) -> str:
    """Empty if that is in memory, unknown, or a URL."""
    return "" if file in ("", "?") or "://" in file else os.path.realpath(file)


def _folder_name(kwargs: dict[str, Any], storage: str) -> str:
    """Of a distributed checkpoint."""
    return _file_name(kwargs.get("checkpoint_id") or getattr(kwargs.get(storage), "path", None)) or "?"


def watch(seen: Callable[[object, str], None]) -> None:
    left = iter(range(_MOST_REPORTS))

    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = original(*args, **kwargs)
        file = args[0] if args else kwargs.get("f", kwargs.get("filename"))
        # What comes from a bucket has no file's name.
        name = _file_name(file) or ("?" if BUCKET_ENDPOINT in os.environ else "")
        if name and isinstance(state, dict) and next(left, None) is not None:
            seen(state, name)
        return state

    def fill(original: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(state_dict, *args, **kwargs)
        seen(state_dict, _folder_name(kwargs, "storage_reader"))
        return result

    _replace("torch", "load", load)
    _replace("safetensors.torch", "load_file", load)
    _replace("torch.distributed.checkpoint", "load", fill)


def watch_saves(saving: Saving) -> None:
    distributed = threading.local()

    def save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state, file = (
            *args,
            *(kwargs[key] for key in ("obj", "tensors", "f", "filename") if key in kwargs),
            None,
            None,
        )[:2]
        # torch pickles tensors through this function, and so does a distributed save.
        is_own = isinstance(state, dict | list | tuple) or _file_name(file)
        done = saving(state, _file_name(file), False) if is_own and not vars(distributed) else None
        result = original(*args, **kwargs)
        if done:
            done(result)
        return result

    def save_distributed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if vars(distributed):
            return original(*args, **kwargs)
        distributed.call, distributed.done = (
            (_folder_name(kwargs, "storage_writer"), original.__name__ == "async_save"),
            None,
        )
        try:
            result = original(*args, **kwargs)
            if distributed.done:
                distributed.done(result)
            return result
        finally:
            vars(distributed).clear()

    def gather(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Here torch has called each object's `state_dict`, which the probe must not."""
        state = original(*args, **kwargs)
        if vars(distributed):
            distributed.done = distributed.done or saving(state, *distributed.call)
        return state

    def watch_distributed() -> None:
        if hasattr(
            sys.modules[saver := "torch.distributed.checkpoint.state_dict_saver"], "_stateful_to_state_dict"
        ):
            _replace(saver, "_stateful_to_state_dict", gather)
        for name in ("save", "async_save"):
            _replace("torch.distributed.checkpoint", name, save_distributed)

    def dump(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_to_a_file = len(args) > 1 and isinstance(args[0], dict) and _file_name(args[1])
        return save(original, *args, **kwargs) if is_to_a_file else original(*args, **kwargs)

    _replace("torch", "save", save)
    _replace("pickle", "dump", dump)
    _replace("safetensors.torch", "save_file", save)
    imports.after("torch.distributed.checkpoint", watch_distributed)


def parts_of(state: object) -> list[str]:
    keys = state if isinstance(state, dict) else ()
    return list(dict.fromkeys(str(key).partition(".")[0][:60] for key in keys))[:20]
