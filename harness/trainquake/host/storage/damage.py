"""Damages one file, and never under any name but those given."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import tempfile
import zipfile
from typing import BinaryIO

from trainquake.host.system.files import File
from trainquake.host.system.permissions import permitted


def damage_file(names: list[File], damage: str) -> str:
    """`names` all lead to one file. Returns what has happened to it."""
    first = names[0]
    if damage == "delete":
        with permitted(os.path.dirname(first.path), stat.S_IWUSR):
            _require(first)
            os.unlink(first.path)
        return "was deleted"

    def change(file: BinaryIO) -> str:
        proof = (_flip if damage == "flip" else _truncate)(file, first.status.st_size)
        # Damage does not make a checkpoint any newer.
        os.utime(file.fileno(), ns=(first.status.st_atime_ns, first.status.st_mtime_ns))
        return proof

    with contextlib.ExitStack() as stack:
        is_only_name = first.status.st_nlink == 1
        stack.enter_context(permitted(first.path, stat.S_IRUSR | (stat.S_IWUSR if is_only_name else 0)))
        file: BinaryIO = stack.enter_context(open(first.path, "r+b" if is_only_name else "rb"))
        status = os.fstat(file.fileno())
        _require(first, status)
        if is_only_name and status.st_nlink == 1:
            return change(file)
        # Some name of it may not be the run's, so a damaged copy takes the place of those that are.
        for folder in {os.path.dirname(name.path) for name in names}:
            stack.enter_context(permitted(folder, stat.S_IWUSR))
        drafts = stack.enter_context(tempfile.TemporaryDirectory(dir=os.path.dirname(first.path), prefix="."))
        with open(os.path.join(drafts, "copy"), "w+b") as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            proof = change(copy)
            os.fchmod(copy.fileno(), stat.S_IMODE(first.status.st_mode))
        for name in names:
            os.link(copy.name, link := os.path.join(drafts, "link"))
            _require(name)
            os.replace(link, name.path)
        return proof


def _require(file: File, opened: os.stat_result | None = None) -> None:
    if not file.is_still_there() or (opened and not os.path.samestat(opened, file.status)):
        raise FileNotFoundError("another file has taken its name")


def _flip(file: BinaryIO, size: int) -> str:
    """Inside a tensor if it can, where no parser will notice."""
    middle = size // 2
    with contextlib.suppress(zipfile.BadZipFile, ValueError, OSError), zipfile.ZipFile(file) as archive:
        members = sorted(archive.infolist(), key=lambda member: member.header_offset)
        largest = max(members, key=lambda member: ("/data/" in member.filename, member.compress_size))
        # The lengths of the name and of the padding end its header.
        lengths = os.pread(file.fileno(), 4, largest.header_offset + 26)
        start = (
            largest.header_offset + 30 + sum(int.from_bytes(lengths[at : at + 2], "little") for at in (0, 2))
        )
        middle = start + largest.compress_size // 2
    before = os.pread(file.fileno(), 8, middle)
    os.pwrite(file.fileno(), bytes(byte ^ 1 for byte in before), middle)
    return f"had a bit flipped in each of {len(before)} bytes, from byte {middle:,}"


def _truncate(file: BinaryIO, size: int) -> str:
    os.ftruncate(file.fileno(), size // 2)
    return f"was cut from {size:,} bytes to {size // 2:,}"
