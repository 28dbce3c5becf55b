"""The system calls that can change a file by its name, and what their arguments mean."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = -100, 256, 512, 1024, 4096
_CREAT = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


class Signature(NamedTuple):
    action: str
    #: Fields of `Call`, in the order of the arguments. "_" is one that does not matter.
    arguments: str
    x86_64: int
    aarch64: int | None = None
    flags: int = 0


_SIGNATURES = (
    Signature("open", "path flags mode", 2),
    Signature("open", "path mode", 85, flags=_CREAT),
    Signature("open", "folder path flags mode", 257, 56),
    Signature("truncate", "path size", 76, 45),
    Signature("delete", "path", 87),
    Signature("delete", "path", 84, flags=AT_REMOVEDIR),
    Signature("delete", "folder path flags", 263, 35),
    Signature("rename", "path new_path", 82),
    Signature("rename", "folder path new_folder new_path", 264, 38),
    Signature("rename", "folder path new_folder new_path flags", 316, 276),
    Signature("link", "path new_path", 86),
    Signature("link", "folder path new_folder new_path flags", 265, 37),
    Signature("symlink", "target path", 88),
    Signature("symlink", "target folder path", 266, 36),
    Signature("mkdir", "path mode", 83),
    Signature("mkdir", "folder path mode", 258, 34),
    Signature("chmod", "path mode", 90),
    Signature("chmod", "folder path mode", 268, 53),
    Signature("chmod", "folder path mode flags", 452, 452),
    # chown and utime, in all their forms.
    Signature("attributes", "path", 92),
    Signature("attributes", "path", 94, flags=AT_SYMLINK_NOFOLLOW),
    Signature("attributes", "folder path _ _ flags", 260, 54),
    Signature("attributes", "path", 132),
    Signature("attributes", "path", 235),
    Signature("attributes", "folder path", 261),
    Signature("attributes", "folder path _ flags", 280, 88),
)
_TEXTS = ("target", "path", "new_path")

MACHINE = os.uname().machine
#: By their numbers on this processor.
SIGNATURES: dict[int, Signature] = {
    number: signature for signature in _SIGNATURES if (number := getattr(signature, MACHINE, None))
}
#: openat2, io_uring_setup and open_by_handle_at. They fail as on a kernel that lacks them.
UNAVAILABLE = (437, 425, 304 if MACHINE == "x86_64" else 265)


@dataclass
class Call:
    action: str
    flags: int
    folder: int = AT_FDCWD
    #: None for a null pointer, by which some calls mean the descriptor itself.
    path: str | None = None
    new_folder: int = AT_FDCWD
    new_path: str | None = None
    #: What a new symbolic link is to hold.
    target: str | None = None
    mode: int = 0
    size: int = 0


def decode(number: int, arguments: Sequence[int], text_at: Callable[[int], str]) -> Call:
    """`text_at` gives the string at an address. It is called in the order of the arguments."""
    signature = SIGNATURES[number]
    call = Call(signature.action, signature.flags)
    for name, value in zip(signature.arguments.split(), arguments, strict=False):
        if name in _TEXTS:
            setattr(call, name, text_at(value) if value else None)
        elif name != "_":
            setattr(call, name, value if name == "size" else as_int(value))
    return call


def as_int(register: int) -> int:
    """The upper half of a register is undefined if it holds a C int."""
    return (register + 2**31) % 2**32 - 2**31


def text_arguments(signature: Signature) -> int:
    """A bit for each argument that is a string."""
    return sum(1 << index for index, name in enumerate(signature.arguments.split()) if name in _TEXTS)
