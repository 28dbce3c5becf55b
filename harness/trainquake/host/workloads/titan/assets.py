"""A tokenizer and a text that need no download."""

from __future__ import annotations

import functools
import itertools
import json
import os
import random
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics

_SPECIAL = {"bos_token": "<|begin|>", "eos_token": "<|end|>"}
_WORDS_IN_A_ROW = 12


class EndlessText:
    """Rows of made-up prose that no run is long enough to repeat, so a model cannot learn them by heart.

    Each row is a random walk over the pairs of words in Python's own manual, seeded by the row's number.
    """

    def __len__(self) -> int:
        return 2**31 - 1

    def __getitem__(self, index: int) -> dict[str, str]:
        words, followers = _manual()
        dice = random.Random(int(index))
        row = [dice.choice(words)]
        while len(row) < _WORDS_IN_A_ROW:
            row.append(dice.choice(followers[row[-1]]))
        return {"text": " ".join(row)}


@functools.cache
def _manual() -> tuple[list[str], dict[str, list[str]]]:
    """Its words, and for each word those that follow it."""
    words = [word for word in " ".join(topics.values()).split() if word.isalpha()]
    followers = defaultdict(list)
    for word, following in itertools.pairwise([*words, words[0]]):
        followers[word].append(following)
    return words, followers


def tokenizer(parent: Path) -> str:
    """Its folder. Each rank of a host may be making it at once."""
    folder = parent / "tokenizer"
    if not folder.exists():
        draft = folder.with_suffix(f".{os.getpid()}")
        draft.mkdir(parents=True)
        _write_tokenizer(draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise
    return str(folder)


def _write_tokenizer(folder: Path) -> None:
    """One token for each byte. The file's format has outlasted the API that builds one."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    special = [{"id": 256 + index, "content": text, **flags} for index, text in enumerate(_SPECIAL.values())]
    made = {
        "version": "1.0",
        "added_tokens": special,
        "decoder": {"type": "ByteFallback"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
    }
    (folder / "tokenizer.json").write_text(json.dumps(made))
    (folder / "tokenizer_config.json").write_text(json.dumps(_SPECIAL))
