"""Answers the calls that the kernel holds. It runs in the job's subreaper, which may read its memory."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import socket
import sys
from collections.abc import Callable

from trainquake.host.guard import calls, seccomp, wire
from trainquake.host.guard.caller import Caller, dump_stack_on_request
from trainquake.host.guard.edits import Refusal
from trainquake.host.guard.rules import Rules
from trainquake.host.guard.view import error
from trainquake.host.protocol.connection import in_background

_PATH_MAX = 4096


class Supervision:
    """Made before a fork. The child calls `submit`, and its parent `take_charge` and `finish`."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._settings = wire.read_settings(address)
        self._parents_end, self._childs_end = socket.socketpair()
        self._rules: Rules | None = None

    def submit(self) -> None:
        self._parents_end.close()
        with self._childs_end as parent:
            is_held = False
            with contextlib.suppress(OSError):
                if parent.recv(1):
                    socket.send_fds(parent, [b"."], [listener := seccomp.install()])
                    os.close(listener)
                    is_held = True
        if not (is_held or self._settings.has_library):
            print(
                "your files cannot be kept safe from the job: this kernel cannot hold its calls, and there is"
                " no C compiler where trainquake runs; install gcc there, or set CC",
                file=sys.stderr,
            )
            sys.exit(127)
        # The child of a warm parent has the library already, and runs no other program.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).trainquake_attach_guard()
        dump_stack_on_request()

    def take_charge(self, child: int) -> None:
        self._childs_end.close()
        with self._parents_end as line, contextlib.suppress(OSError):
            if can_supervise(child):
                line.send(b".")
                for listener in socket.recv_fds(line, 1, 1)[1]:
                    stop = functools.partial(wire.ask_to_stop, self._address)
                    self._rules = Rules(self._settings)
                    in_background(supervise, listener, self._rules, stop)

    def finish(self) -> None:
        """Once the job has ended. A call that was cut short would leave files that are on no record."""
        if self._rules:
            self._rules.close()


def can_supervise(pid: int) -> bool:
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError:
        return False
    return bool(seccomp.filter_flags())


def supervise(descriptor: int, rules: Rules, stop: Callable[[str], None]) -> None:
    listener, is_stopped = seccomp.Listener(descriptor), False
    for held in listener:
        # From then on no call is answered, so the job waits until the run has ended it.
        if is_stopped:
            continue
        try:
            _answer(listener, held, rules)
        except Refusal as refusal:
            is_stopped = True
            stop(
                refusal.sentence(Caller(held.thread).describe(functools.partial(listener.start_again, held)))
            )
        except OSError as problem:
            with contextlib.suppress(FileNotFoundError):
                listener.finish(held, problem.errno or errno.EIO)
        except Exception as problem:
            is_stopped = True
            stop(f"the guard of your files failed, so the job was stopped: {problem!r}")


def _answer(listener: seccomp.Listener, held: seccomp.HeldCall, rules: Rules) -> None:
    caller = Caller(held.thread)
    memory = os.open(f"{caller.proc}/mem", os.O_RDONLY)
    try:
        call = calls.decode(held.number, held.arguments, functools.partial(_text_at, memory))
    finally:
        os.close(memory)
    if (answer := rules.decide(caller, call)) is None:
        listener.go_ahead(held)
    elif answer.descriptor is None:
        listener.finish(held, answer.error)
    else:
        try:
            listener.give(held, answer.descriptor, call.flags)
        finally:
            os.close(answer.descriptor)


def _text_at(memory: int, address: int) -> str:
    try:
        text, end, _ = os.pread(memory, _PATH_MAX, address).partition(b"\0")
    except OSError:
        raise error(errno.EFAULT) from None
    if not end:
        raise error(errno.ENAMETOOLONG)
    return os.fsdecode(text)
