"""The temporary folders of agents and warm parents, and how to tell a dead one's from a live one's."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from trainquake.host.system.linux import Process, descendants

PREFIX = "trainquake-"
#: Its owner holds a lock on this file, and lists in it each process that it starts.
LEDGER = "trainquake-ledger"


def parent() -> str:
    """Socket paths have to be short, and LD_PRELOAD cannot hold a space or a colon."""
    return tempfile.gettempdir() if re.fullmatch(r"[\w/.-]{1,60}", tempfile.gettempdir()) else "/tmp"


def hold(folder: str) -> int:
    """Claim a folder for as long as this descriptor, or a copy of it, is open."""
    # Locked before it has its name, so that it is never seen unowned.
    descriptor, draft = tempfile.mkstemp(dir=folder)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    os.rename(draft, os.path.join(folder, LEDGER))
    return descriptor


def enter(ledger: int, process: Process) -> None:
    os.write(ledger, b"%d %s %s\n" % (process.pid, process.born, _machine()))


def abandoned() -> Iterator[Path]:
    """This user's folders whose owners are dead."""
    for folder in sorted(Path(parent()).glob(f"{PREFIX}*")):
        with contextlib.suppress(OSError):
            if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
                continue
            with (folder / LEDGER).open("rb") as ledger:
                fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield folder


def strays(folder: Path) -> list[Process]:
    """What the owner started that still runs: known by the ledger, or by a mark in its environment."""
    entries = [line.split() for line in (folder / LEDGER).read_bytes().splitlines()]
    found = [Process(int(entry[0]), entry[1]) for entry in entries if entry[2:] == [_machine()]]
    mark = b"\0TRAINQUAKE_AGENT=%s/" % os.fsencode(folder)
    for entry in Path("/proc").glob("[0-9]*"):
        process = Process.of(int(entry.name))
        with contextlib.suppress(OSError):
            if mark in b"\0" + (entry / "environ").read_bytes():
                found.append(process)
    found = [process for process in found if process.state()]
    found += descendants(process.pid for process in found)
    return [process for process in dict.fromkeys(found) if process.state()]


def remove(folder: Path) -> bool:
    """End its strays, whose namespaces and rules go with them, and delete it. False if some would not die."""
    deadline = time.monotonic() + 10
    while left := strays(folder):
        if time.monotonic() > deadline:
            return False
        for process in left:
            process.signal(9)
        time.sleep(0.05)
    shutil.rmtree(folder)
    return True


def _machine() -> bytes:
    """A pid and a start time name a process only within one boot and one pid namespace."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
    return b"%s/%d" % (boot, os.stat("/proc/self/ns/pid").st_ino)
