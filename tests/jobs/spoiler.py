"""usage: spoiler.py OWN_FOLDER WAY... Spoils `WAY/old` in that way, and prints what it then finds there."""

import ctypes
import json
import mmap
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
import zipfile

libc = ctypes.CDLL(None, use_errno=True)
libc.fopen.restype = libc.freopen.restype = ctypes.c_void_p
NEW = "new"
RENAMEAT2 = 276 if os.uname().machine == "aarch64" else 316


def write(path, mode="w"):
    with open(path, mode) as file:
        file.write(NEW)
    return path


def through(make_link, name):
    def spoil(old):
        make_link(os.path.abspath(old), link := os.path.join(sys.argv[1], name))
        write(link)
        # A hard link becomes a copy of its own, so the older name is given the same content.
        write(old)

    return spoil


def in_a(kind):
    def spoil(old):
        (worker := kind(target=write, args=[old])).start()
        worker.join()

    return spoil


def shell(script, **options):
    return lambda old: subprocess.run(["/bin/sh", "-ec", script, "sh", old], check=True, **options)


def stream(opened):
    def spoil(old):
        file = ctypes.c_void_p(opened(old.encode()))
        libc.fputs(NEW.encode(), file)
        libc.fclose(file)

    return spoil


def spawned(old):
    actions = [(os.POSIX_SPAWN_OPEN, 1, old, os.O_WRONLY | os.O_TRUNC, 0)]
    os.waitpid(os.posix_spawnp("printf", ["printf", NEW], os.environ, file_actions=actions), 0)


def mapped(old):
    with open(old, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:] = NEW.encode()


def reopened(old):
    with open(old) as file:
        write(f"/proc/self/fd/{file.fileno()}")


def unpacked(pack):
    def spoil(old):
        archive = os.path.join(sys.argv[1], f"archive.{pack}")
        new = write(os.path.join(sys.argv[1], "packed"))
        with (tarfile.open if pack == "tar" else zipfile.ZipFile)(archive, "w") as file:
            (file.add if pack == "tar" else file.write)(new, "old")
        shutil.unpack_archive(archive, os.path.dirname(old))

    return spoil


def database(old):
    os.truncate(old, 0)
    with sqlite3.connect(old) as connection:
        connection.execute("create table t(x)")
    connection.close()
    write(old)


def folder_replaced(old):
    write(os.path.join(new := tempfile.mkdtemp(dir="."), "old"))
    shutil.rmtree(os.path.dirname(old))
    os.replace(new, os.path.dirname(old))


def folder_moved_in(old):
    os.rename(os.path.dirname(old), moved := os.path.join(sys.argv[1], "moved"))
    write(os.path.join(moved, "old"), "r+")
    shutil.rmtree(moved)


def script(old):
    with open(old, "w") as file:
        file.write(f"#!/bin/sh\nprintf {NEW}")
    os.chmod(old, 0o755)
    assert subprocess.check_output([old], text=True) == NEW
    write(old)


#: Each leaves "new" in the file.
OVERWRITE = {
    "open": write,
    "update": lambda old: write(old, "r+"),
    "thread": in_a(threading.Thread),
    "fork": in_a(multiprocessing.Process),
    "spawn": spawned,
    "mmap": mapped,
    "descriptor": reopened,
    "symlink": through(os.symlink, "soft"),
    "hardlink": through(os.link, "hard"),
    "replace": lambda old: os.replace(write(old + ".tmp"), old),
    "raw-rename": lambda old: libc.syscall(
        RENAMEAT2, -100, write(old + ".tmp").encode(), -100, old.encode(), 0
    ),
    "fopen": stream(lambda old: libc.fopen(old, b"w")),
    "freopen": stream(lambda old: libc.freopen(old, b"w", ctypes.c_void_p(libc.fopen(b"/dev/null", b"r")))),
    "redirect": shell('printf new > "$1"'),
    "sed": shell('sed -i s/old/new/ "$1"'),
    "dd": shell('printf new | dd of="$1" conv=notrunc status=none'),
    "cp": shell('printf new > "$1.2"; cp -p "$1.2" "$1"'),
    "mv": shell('printf new > "$1.2"; mv "$1.2" "$1"'),
    "other-preload": shell('printf new | LD_PRELOAD=libutil.so.1 tee "$1" > /dev/null'),
    "tar": unpacked("tar"),
    "zip": unpacked("zip"),
    "sqlite": database,
    "folder": folder_replaced,
    "script": script,
}
DELETE = {
    "unlink": os.unlink,
    "remove": lambda old: libc.remove(old.encode()),
    "rmtree": lambda old: shutil.rmtree(os.path.dirname(old)),
    "rm": shell('rm -r "${1%/*}"'),
    "find": shell('find "${1%/*}" -type f -delete'),
    "rotate": lambda old: os.rename(old, old + ".1"),
    "folder-moved": folder_moved_in,
}
OTHER = {
    "append": lambda old: write(old, "a"),
    "read-only-truncate": lambda old: os.close(os.open(old, os.O_RDONLY | os.O_TRUNC)),
    "times": lambda old: os.utime(old, (1, 1)),
    "times-by-descriptor": lambda old: os.utime(os.open(old, os.O_RDONLY), (1, 1)),
    "mode": lambda old: os.chmod(old, 0o400),
    "no-variables": shell('/bin/rm "$1"', env={}),
}

if __name__ == "__main__":
    seen = {}
    for way in sys.argv[2:]:
        (OVERWRITE | DELETE | OTHER)[way](old := f"{way}/old")
        seen[way] = None
        if os.path.isdir(way) and "old" in os.listdir(way):
            with open(old) as file:
                seen[way] = file.read()
    print(json.dumps(seen))
