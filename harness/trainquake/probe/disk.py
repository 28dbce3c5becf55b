"""Sees a trainer load a checkpoint from a file, by `torch.load` or by torch's distributed checkpoints."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from trainquake.probe import imports

#: A data loader may load a file for every sample.
_MOST_REPORTS = 50


def watch(seen: Callable[[object], None]) -> None:
    torch: Any = sys.modules["torch"]
    load, left = torch.load, iter(range(_MOST_REPORTS))

    @functools.wraps(load)
    def watched(f: Any, *args: Any, **kwargs: Any) -> Any:
        state = load(f, *args, **kwargs)
        from_a_file = isinstance(f, str | os.PathLike) or isinstance(getattr(f, "name", None), str)
        if from_a_file and isinstance(state, dict) and next(left, None) is not None:
            seen(state)
        return state

    def watch_distributed() -> None:
        checkpoints: Any = sys.modules["torch.distributed.checkpoint"]
        fill = checkpoints.load

        @functools.wraps(fill)
        def filled(state_dict: Any, *args: Any, **kwargs: Any) -> Any:
            seen(state_dict)
            return fill(state_dict, *args, **kwargs)

        checkpoints.load = vars(sys.modules[fill.__module__])[fill.__name__] = filled

    # Under its defining module's name too, or it could not be pickled for a data loader's workers.
    torch.load = torch.serialization.load = watched
    imports.after("torch.distributed.checkpoint", watch_distributed)


def parts_of(state: object) -> list[str]:
    keys = state if isinstance(state, dict) else ()
    return list(dict.fromkeys(str(key).partition(".")[0][:60] for key in keys))[:20]
