"""A tokenizer and a text for the debug size, so that it needs no download."""

from __future__ import annotations

import json
import os
import random
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

_SPECIAL = {"bos_token": "<|begin|>", "eos_token": "<|end|>"}


def tokenizer(parent: Path) -> str:
    return _made(parent / "tokenizer", _write_tokenizer)


def data(parent: Path) -> str:
    return _made(parent / "data", _write_data)


def _made(folder: Path, write: Callable[[Path], None]) -> str:
    """Each rank of a host may be doing this at once."""
    if not folder.exists():
        draft = folder.with_suffix(f".{os.getpid()}")
        draft.mkdir(parents=True)
        write(draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise
    return str(folder)


def _write_tokenizer(folder: Path) -> None:
    """One token for each byte."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(list(_SPECIAL.values()))
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(_SPECIAL))


def _write_data(folder: Path) -> None:
    """Python's own prose, in short pieces in a fixed, mixed order, so that all ranks see text alike."""
    words = " ".join(topics.values()).split()
    pieces = [" ".join(words[start : start + 8]) for start in range(0, len(words), 8)]
    pieces = [piece for piece in pieces if sum(map(str.isalpha, piece)) > 0.7 * len(piece)]
    random.Random(0).shuffle(pieces)
    (folder / "train.jsonl").write_text("".join(json.dumps({"text": piece}) + "\n" for piece in pieces))
