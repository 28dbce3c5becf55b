"""Runs a command that does not train under the guard, on this kernel or as on one that cannot hold calls."""

import ctypes
import errno
import os
import stat
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

from trainquake import Expect, Job, Profile, Scenario
from trainquake.host.system import linux
from trainquake.runs.running import carry_out, prepare

#: What keeps the files safe.
MECHANISMS = ["kernel", "library"]


def take_seccomp_away():
    """From this thread and all that it starts, as on a kernel without it."""
    number = 277 if os.uname().machine == "aarch64" else 317
    code = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50000 | errno.ENOSYS), (6, 0, 0, 0x7FFF0000)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))
    linux.give_up_new_privileges()
    linux.system_call("seccomp", 1, 0, struct.pack("HP", len(code), ctypes.addressof(program)))


def run_guarded(folder, *command, mechanism="kernel", faults=(), is_a_try=False, **job):
    """The command runs in `folder`, and the run's own folder is beside that."""
    words = [str(word) for word in command]
    words = [sys.executable, *words] if words[0].endswith(".py") or words[0] == "-c" else words
    scenario = Scenario(
        job=Job(stack="pytorch", command=words, folder=str(folder), timeouts={"start": 200}, **job),
        faults=list(faults),
        expect=Expect(skip=["loss-parity"]),
    )
    out = folder.parent / f"run-{len(list(folder.parent.glob('run-*')))}"
    out.mkdir()
    plan = prepare(scenario, Profile(local={"namespaces": "off"}), seed=None, time_scale=1, repeat="")
    with ThreadPoolExecutor(initializer=take_seccomp_away if mechanism == "library" else None) as thread:
        return thread.submit(carry_out, plan, out, is_a_try=is_a_try).result()


def output(run):
    return "".join(path.read_text() for path in sorted((run.folder / "logs").glob("replica-*")))


def plant(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def inventory(folder):
    """All that must stay as it is of each name: a folder's times change when a new name is made in it."""
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        found[path] = [status.st_ino, status.st_mode, status.st_uid]
        if not stat.S_ISDIR(status.st_mode):
            found[path] += [status.st_mtime_ns, os.readlink(path) if path.is_symlink() else path.read_bytes()]
    return found


def harmed(before):
    now = inventory(next(iter(before)))
    return [str(path) for path in before if now.get(path) != before[path]]
