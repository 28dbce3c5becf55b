"""Digests of the files that a job leaves when it has finished. Equal tensors give equal digests.

A file's bytes would not: a pickle depends on which objects are the same, and on the order of their making.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import pickletools
import re
import stat
import zipfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from trainquake.host.protocol import DATA, NUMBERS, RANDOM_STATE_BYTES, combined
from trainquake.host.storage.operations import LOGS

_MOST_FILES = 5000
#: Of one file or one tensor, in bytes. No more is read.
_MOST_READ = 64 << 20
#: A tensor of no more bytes than this is one number.
_NUMBER = 8


def files_left(folder: str) -> dict[str, str]:
    """By relative path: `DATA` and a digest of its tensors, or else `NUMBERS` and one of its bytes."""
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    found = {}
    for path in itertools.islice((path for path in paths if not LOGS.search(path)), _MOST_FILES):
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.stat(path).st_mode):
                with open(path, "rb") as file:
                    found[os.path.relpath(path, folder)] = digest_of(file)
    return found


def digest_of(file: BinaryIO) -> str:
    for tensors_in in (_zipped, _safetensors, _array, _pickled):
        file.seek(0)
        # Each refuses a file of another kind, with an error of its own.
        with contextlib.suppress(Exception):
            tensors = {(size, crc) for size, crc in tensors_in(file) if size > _NUMBER}
            if tensors := {tensor for tensor in tensors if tensor[0] not in RANDOM_STATE_BYTES}:
                return DATA + combined(repr(sorted(tensors)))
    file.seek(0)
    data = file.read(_MOST_READ)
    # A log under another name has more lines after a resume.
    return f"{NUMBERS}{zlib.crc32(data):08x}/{data.count(10)}"


def _zipped(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """Of `torch.save` and `numpy.savez`. The directory has the checksums."""
    with zipfile.ZipFile(file) as archive:
        entries = (entry for entry in archive.infolist() if re.search(r"/data/\d+$|\.npy$", entry.filename))
        yield from ((entry.file_size, entry.CRC) for entry in entries)


def _safetensors(file: BinaryIO) -> Iterator[tuple[int, int]]:
    length = int.from_bytes(file.read(8), "little")
    for entry in json.loads(file.read(min(length, _MOST_READ))).values():
        if "data_offsets" in entry:
            start, end = entry["data_offsets"]
            file.seek(8 + length + start)
            yield end - start, zlib.crc32(file.read(min(end - start, _MOST_READ)))


def _array(file: BinaryIO) -> Iterator[tuple[int, int]]:
    if file.read(6) == b"\x93NUMPY":
        data = file.read(_MOST_READ)
        yield len(data), zlib.crc32(data)


def _pickled(file: BinaryIO) -> Iterator[tuple[int, int]]:
    if file.read(1) != b"\x80":
        return
    file.seek(0)
    for _, value, _ in pickletools.genops(file.read(_MOST_READ)):
        if isinstance(value, bytes | bytearray):
            data = bytes(value)
            if data[:1] == b"\x80" and b"torch\n" in data[:400]:
                data = _storage_of(data)
            yield len(data), zlib.crc32(data)


def _storage_of(data: bytes) -> bytes:
    """torch pickles a storage as five pickles, which hold its address, then its length and its bytes."""
    for _ in range(5):
        *_, (_, _, end) = pickletools.genops(data)
        data = data[(end or 0) + 1 :]
    return data[8:]
