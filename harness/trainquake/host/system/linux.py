"""Processes and namespaces, through /proc and libc."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import socket
import struct
from collections.abc import Iterable
from typing import NamedTuple

NAMESPACES = {"user": 0x10000000, "net": 0x40000000, "uts": 0x04000000}
_PR_SET_DUMPABLE, _PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP = 4, 28, 4
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 47, 2
_CAPABILITY_VERSION = 0x20080522
_AT_FDCWD, _AT_SYMLINK_FOLLOW = -100, 0x400
#: Older C libraries have no functions for these. The numbers are x86-64's and AArch64's.
_SYSTEM_CALLS = {"seccomp": (317, 277), "tgkill": (234, 131)}
_libc = ctypes.CDLL(None, use_errno=True)


class Process(NamedTuple):
    """A pid with its start time, so that a signal never reaches a later owner of the pid."""

    pid: int
    born: bytes

    @classmethod
    def of(cls, pid: int) -> Process:
        fields = _stat(pid)
        return cls(pid, fields[19] if fields else b"")

    def state(self) -> str:
        """The kernel's letter for it, or "" once it is dead."""
        fields = _stat(self.pid)
        return fields[0].decode() if fields and fields[19] == self.born and fields[0] not in b"ZX" else ""

    def handles(self, number: int) -> bool:
        """Whether it catches or ignores that signal."""
        with contextlib.suppress(OSError), open(f"/proc/{self.pid}/status", errors="replace") as file:
            found = re.findall(r"^Sig(?:Cgt|Ign):\s*(\w+)", file.read(), re.MULTILINE)
            return any(int(mask, 16) >> (number - 1) & 1 for mask in found)
        return False

    def signal(self, number: int) -> bool:
        if not self.state():
            return False
        try:
            os.kill(self.pid, number)
        except ProcessLookupError:
            return False
        return True


def peer_of(sock: socket.socket) -> Process:
    """The process at the other end of a Unix socket."""
    return Process.of(struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])


def user_of(sock: socket.socket) -> int:
    """Whose that process is."""
    return int(struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1])


def _stat(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(2048).rpartition(b")")[2].split()
    except OSError:
        return []


def descendants(roots: Iterable[int]) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (fields := _stat(int(name))):
            children.setdefault(int(fields[1]), []).append(Process(int(name), fields[19]))
    found = [child for root in roots for child in children.pop(root, [])]
    for process in found:
        found.extend(children.pop(process.pid, []))
    return found


def adopt_orphans() -> None:
    """Descendants that daemonise are reparented to this process, so none can slip away."""
    _check(_libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


def end_descendants() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for process in descendants([os.getpid()]):
                    process.signal(9)
                os.wait()


def unshare(*kinds: str) -> None:
    _check(_libc.unshare(sum(NAMESPACES[kind] for kind in kinds)))


def enter(kind: str, descriptor: int) -> None:
    """Join a namespace, unless this thread is in it already."""
    if os.fstat(descriptor).st_ino != os.stat(f"/proc/thread-self/ns/{kind}").st_ino:
        _check(_libc.setns(descriptor, NAMESPACES[kind]))


def open_namespace(kind: str) -> int:
    return os.open(f"/proc/thread-self/ns/{kind}", os.O_RDONLY)


def give_up_new_privileges() -> None:
    """For good, and for all descendants: a setuid program then runs as its caller."""
    _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))


def change_user(user: int, group: int, groups: list[int]) -> None:
    """This process and all that it starts keep the capabilities that it has. It must have one thread."""
    _check(_libc.prctl(_PR_SET_SECUREBITS, _SECBIT_NO_SETUID_FIXUP, 0, 0, 0))
    os.setgroups(groups)
    os.setgid(group)
    os.setuid(user)
    # Without this, its entries in /proc would be root's.
    _check(_libc.prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0))
    # The effective, permitted and inheritable sets of the first 32 capabilities, and then of the rest.
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    _check(_libc.capget(header, sets))
    sets[2], sets[5] = sets[1], sets[4]
    _check(_libc.capset(header, sets))
    permitted = sets[1] | sets[4] << 32
    for number in range(permitted.bit_length()):
        if permitted >> number & 1:
            _check(_libc.prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, number, 0, 0))


def system_call(name: str, *arguments: object) -> int:
    result: int = _libc.syscall(_SYSTEM_CALLS[name][os.uname().machine == "aarch64"], *arguments)
    _check(min(result, 0))
    return result


def signal_thread(pid: int, thread: int, number: int) -> None:
    system_call("tgkill", pid, thread, number)


def link(source: str, new: str, follows: bool) -> None:
    """`os.link` cannot be made to follow a symbolic link."""
    flags = _AT_SYMLINK_FOLLOW if follows else 0
    _check(_libc.linkat(_AT_FDCWD, os.fsencode(source), _AT_FDCWD, os.fsencode(new), flags))


def _check(status: int) -> None:
    if status != 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
