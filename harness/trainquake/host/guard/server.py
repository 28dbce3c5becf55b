"""The agent's part: tells the library where a path leads, and decides on calls if the kernel holds none."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from trainquake.host.guard import LIBRARY, OLDER_FILE, VARIABLE, calls, leftovers, seccomp, wire
from trainquake.host.guard.caller import Caller
from trainquake.host.guard.edits import Refusal
from trainquake.host.guard.rules import Rules
from trainquake.host.guard.supervisor import can_supervise, supervise
from trainquake.host.guard.view import Place
from trainquake.host.protocol.connection import in_background
from trainquake.host.protocol.messages import DiscardNewFiles, GuardFiles, Message, UnsupportedStack
from trainquake.host.system import files, linux


class GuardServer:
    def __init__(self, folder: str, given: GuardFiles, send: Callable[[Message], None]) -> None:
        """`folder` is the agent's own."""
        self.address = os.path.join(folder, "guard")
        self.discard: DiscardNewFiles | None = None
        self._send = send
        self._caches = set(leftovers.cache_folders(dict(os.environ)))
        self._library = _installed(os.path.join(folder, LIBRARY), given.library)
        settings = dataclasses.replace(
            given,
            library="",
            has_library=bool(self._library),
            run_dir=os.path.realpath(given.run_dir),
            checkpoint_folder=os.path.realpath(given.checkpoint_folder),
            state=given.state or os.path.join(folder, "guard-state"),
            private=os.path.realpath(given.private or os.path.join(folder, "private")),
            began=time.time() - (time.monotonic() - given.began),
        )
        self._rules = Rules(settings)
        if settings.has_library:
            self._hide(settings.hidden, os.path.join(settings.state, "hidden"))
        wire.write_settings(self.address, settings)
        self._listen(self.address)
        if settings.batch_address:
            # The first agent on a machine serves all of it.
            with contextlib.suppress(OSError):
                self._listen(settings.batch_address)

    def variables(self, env: dict[str, str]) -> dict[str, str]:
        """What is to be added to those of a process that is to be guarded."""
        self._caches.update(leftovers.cache_folders(env))
        # The library makes system calls itself, so any other has to come before it.
        preload = os.pathsep.join(filter(None, (env.get("LD_PRELOAD"), self._library)))
        return {VARIABLE: self.address} | ({"LD_PRELOAD": preload} if preload else {})

    def adopt(self, path: str) -> None:
        """A fault has made this, in place of a file of the job's."""
        with self._rules.locked():
            self._rules.ownership.created(Place(path, path, path))

    def close(self) -> None:
        """Once the job has ended."""
        with self._rules.locked():
            self._send(leftovers.listing(self._rules, self._caches))
            if self.discard:
                leftovers.discard(self._rules, self._caches if self.discard.keeps_caches else None)

    def _hide(self, names: list[str], marker: str) -> None:
        """Of the hosts that share a view, only the first does it."""
        with self._rules.locked(), contextlib.suppress(FileExistsError):
            os.mkdir(marker)
            for top in filter(None, map(files.find, map(os.path.expanduser, names))):
                for file in (top, *files.walk(top.path)):
                    self._rules.view.divert(file.path)

    def _listen(self, address: str) -> None:
        server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        server.bind(wire.socket_address(address))
        server.listen(1024)
        in_background(self._accept, server)

    def _accept(self, server: socket.socket) -> None:
        while True:
            # No file's mode keeps other users from an abstract socket.
            if linux.user_of(sock := server.accept()[0]) == os.getuid():
                in_background(self._serve, sock)
            else:
                sock.close()

    def _serve(self, sock: socket.socket) -> None:
        try:
            with sock, contextlib.suppress(ConnectionError):
                if request := sock.recv(1 << 16):
                    self._answer(sock, request)
        except Exception:
            self._stop(f"the guard of your files failed, so the job was stopped: {traceback.format_exc()}")

    def _answer(self, sock: socket.socket, request: bytes) -> None:
        number, thread, *arguments = wire.REQUEST.unpack_from(request)
        texts = iter(os.fsdecode(request[wire.REQUEST.size :]).split("\0"))
        pid = linux.peer_of(sock).pid
        # In a namespace of its own, a thread has another number.
        caller = Caller(thread if os.path.exists(f"/proc/{pid}/task/{thread}") else pid)
        if number == wire.STOP:
            self._stop(next(texts))
        elif number == wire.GREET:
            self._greet(sock, pid, wants_a_filter=bool(arguments[0]))
        elif number == wire.LOCATE:
            sock.send(
                self._locate(caller, calls.as_int(arguments[0]), next(texts), calls.as_int(arguments[2]))
            )
        else:
            self._decide(sock, caller, calls.decode(number, arguments, lambda _: next(texts)))

    def _greet(self, sock: socket.socket, pid: int, wants_a_filter: bool) -> None:
        """A batch job has no subreaper, so it installs the filter itself and sends its listener here."""
        gets_one = wants_a_filter and can_supervise(pid) and _may_read_strangers()
        reply = wire.REPLY.pack(0, seccomp.filter_flags()) + (seccomp.program() if gets_one else b"")
        socket.send_fds(sock, [reply], [self._rules.view.table])
        for listener in socket.recv_fds(sock, 1, 1)[1] if gets_one else ():
            os.set_inheritable(listener, False)
            in_background(supervise, listener, self._rules, self._stop)

    def _locate(self, caller: Caller, folder: int, path: str, follows: int) -> bytes:
        try:
            with self._rules.locked(), contextlib.closing(caller):
                place = self._rules.view.resolve(caller, folder, path, bool(follows) or path.endswith("/"))
                found = place.location
                if follows == wire.AS_THE_JOB_NAMES_IT:
                    os.lstat(place.path)
                    found = place.name
        except OSError as problem:
            return wire.REPLY.pack(1, -(problem.errno or errno.EIO))
        return wire.REPLY.pack(0, 0) + (os.fsencode(found) if place.is_diverted else b"")

    def _decide(self, sock: socket.socket, caller: Caller, call: calls.Call) -> None:
        try:
            answer = self._rules.decide(caller, call)
        except Refusal as refusal:
            self._stop(refusal.sentence(caller.describe(lambda: None)))
            # It waits until the run has ended it.
            sock.recv(1)
            return
        if answer is None or answer.descriptor is None:
            sock.send(wire.REPLY.pack(answer is not None, -answer.error if answer else 0))
            return
        try:
            socket.send_fds(sock, [wire.REPLY.pack(1, 0)], [answer.descriptor])
        finally:
            os.close(answer.descriptor)

    def _stop(self, reason: str) -> None:
        self._send(UnsupportedStack(reason, OLDER_FILE))


def _installed(path: str, library: str) -> str:
    """Empty if there is none for this processor. An ELF file names its own at that offset."""
    code = bytes.fromhex(library)
    with open(sys.executable, "rb") as python:
        if code[18:20] != python.read(20)[18:20]:
            return ""
    Path(path).write_bytes(code)
    return path


def _may_read_strangers() -> bool:
    """Ubuntu lets a process read only the memory of its descendants."""
    setting = Path("/proc/sys/kernel/yama/ptrace_scope")
    return not setting.exists() or setting.read_text().strip() == "0"
