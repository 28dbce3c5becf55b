"""Has the kernel hold the calls of `calls.py`, in a process and its descendants, until they are answered."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import select
import struct
from collections.abc import Iterator
from typing import NamedTuple

from trainquake.host.guard import calls
from trainquake.host.system import linux

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _HOLD, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
#: The library calls this number, which no kernel has, and gets it back as the error if the filter is on.
_PRESENCE = 3917
#: Without the second, some kernels turn on slow defences against speculation.
_NEW_LISTENER, _SPEC_ALLOW = 8, 4
#: From Linux 5.19 on, a signal cannot make a call start again once it is being carried out.
_WAIT_KILLABLE = 32
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_GO_AHEAD, _AND_ANSWER, _WAKE_ON_THIS_CPU = 1, 2, 1
_START_AGAIN = 513


class HeldCall(NamedTuple):
    id: int
    thread: int
    number: int
    arguments: tuple[int, ...]


def filter_flags() -> int:
    """0 if this kernel is too old, or of another processor."""
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    if calls.MACHINE not in _ARCHITECTURES or version < (5, 14):
        return 0
    return _NEW_LISTENER | _SPEC_ALLOW | (_WAIT_KILLABLE if version >= (5, 19) else 0)


def program() -> bytes:
    Instruction = tuple[int, int, int, int]

    def returning(value: int) -> Instruction:
        return _RETURN, 0, 0, value

    def case(number: int, *body: Instruction) -> list[Instruction]:
        return [(_IF_EQUAL, 0, len(body), number), *body]

    unavailable = returning(_FAIL | errno.ENOSYS)
    # A 32-bit call has other numbers, and would get past.
    code = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, _ARCHITECTURES[calls.MACHINE]), unavailable]
    code += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, 1 << 30), unavailable]
    for number, signature in calls.SIGNATURES.items():
        names = signature.arguments.split()
        if signature.action == "open" and "flags" in names:
            code += case(
                number,
                (_LOAD, 0, 0, _ARGUMENTS_AT + 8 * names.index("flags")),
                (_IF_ANY_BIT, 2, 0, os.O_PATH | (os.O_TMPFILE & ~os.O_DIRECTORY)),
                (_IF_ANY_BIT, 0, 1, os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC),
                returning(_HOLD),
                returning(_ALLOW),
            )
        else:
            code += case(number, returning(_HOLD))
    for number in calls.UNAVAILABLE:
        code += case(number, unavailable)
    code += [*case(_PRESENCE, returning(_FAIL | _PRESENCE)), returning(_ALLOW)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in code)


def install() -> int:
    """Returns the listener's descriptor. It cannot be undone."""
    code = ctypes.create_string_buffer(program())
    description = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    try:
        return linux.system_call("seccomp", 1, filter_flags(), description)
    except PermissionError:
        linux.give_up_new_privileges()
        return linux.system_call("seccomp", 1, filter_flags(), description)


class Listener:
    """Its answers raise FileNotFoundError if the caller has gone."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __iter__(self) -> Iterator[HeldCall]:
        """Until no process has the filter."""
        # Before Linux 6.6, a call only takes longer.
        with contextlib.suppress(OSError):
            fcntl.ioctl(self._descriptor, _SET_FLAGS, _WAKE_ON_THIS_CPU)
        ready = select.poll()
        ready.register(self._descriptor, select.POLLIN)
        while ready.poll()[0][1] & select.POLLIN:
            try:
                fcntl.ioctl(self._descriptor, _RECEIVE, held := bytearray(80))
            except (FileNotFoundError, InterruptedError):
                continue
            identity, thread, number, *arguments = struct.unpack("QI4xi12x6q", held)
            yield HeldCall(identity, thread, number, tuple(arguments))
        os.close(self._descriptor)

    def go_ahead(self, call: HeldCall) -> None:
        self._send(call, 0, _GO_AHEAD)

    def finish(self, call: HeldCall, error: int) -> None:
        self._send(call, error, 0)

    def start_again(self, call: HeldCall) -> None:
        """The caller handles the signal that it has been sent, and then makes the same call."""
        self._send(call, _START_AGAIN, 0)

    def give(self, call: HeldCall, descriptor: int, flags: int) -> None:
        request = bytearray(struct.pack("Q4I", call.id, _AND_ANSWER, descriptor, 0, flags & os.O_CLOEXEC))
        fcntl.ioctl(self._descriptor, _ADD_DESCRIPTOR, request)

    def _send(self, call: HeldCall, error: int, flags: int) -> None:
        fcntl.ioctl(self._descriptor, _SEND, bytearray(struct.pack("QqiI", call.id, 0, -error, flags)))
