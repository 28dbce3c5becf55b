"""A generated trainer, and what is known about it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

#: What a report may call a mistake in the data, or in the gradient.
DATA_WORDS = ("data", "batch", "batches")
GRADIENT_WORDS = ("gradient", "gradients")
SCRIPT = "train.py"


class AmbiguousTruth(Exception):
    """The trainer goes wrong only after some kills. A judge that made others would not be wrong."""


class GeneratorBug(Exception):
    """A trainer crashed by itself, or its own records contradict the generator."""


@dataclass(frozen=True)
class Mutation:
    description: str
    #: The variables that a report may blame.
    names: tuple[str, ...] = ()
    #: Plain words that it may use instead.
    words: tuple[str, ...] = ()

    def is_named_in(self, text: str) -> bool:
        quoted = " ".join(re.findall(r"`([^`]*)`", text))
        paths = " ".join(re.findall(r"""\w+(?:\.\w+|\[['"]?\w+['"]?\])+""", text))
        return any(_has_word(f"{quoted} {paths}", name) for name in self.names) or any(
            _has_word(text.lower(), word) for word in self.words
        )


def _has_word(text: str, word: str) -> bool:
    return re.search(rf"\b{re.escape(word)}\b", text) is not None


@dataclass(frozen=True, kw_only=True)
class Trainer:
    family: str
    source: str
    parts: tuple[str, ...]
    mutations: tuple[Mutation, ...]
    steps: int
    #: For a plain job. An epoch of 0 steps means that its data has none.
    ranks: int = 1
    #: One of the kinds in `restarts.py`.
    restart: str = "none"
    save_every: int = 0
    epoch: int = 0
    #: For a torchft job: how it syncs, and which replica is killed when.
    sync: str = ""
    victim: int = 0
    kill_at: int = 0


@dataclass(frozen=True)
class Truth:
    verdict: Literal["pass", "fail"]
    reason: str
