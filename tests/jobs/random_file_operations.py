"""usage: random_file_operations.py SEED OWN_FOLDER COUNT. Prints each result, and then all that it sees."""

import errno
import os
import random
import shutil
import stat
import sys

draw = random.Random(int(sys.argv[1]))
own = sys.argv[2]


def path():
    parts = draw.choices("abcd", k=draw.choice([1, 1, 2, 2, 2, 3]))
    if draw.random() < 0.05:
        parts.insert(1, "../top" if len(parts) > 1 else "")
    top = draw.choice(["top", "top", "top", os.path.abspath("top"), own])
    print(os.path.join("own" if top == own else "top", *parts), end=" ")
    return os.path.join(top, *parts)


def write(name, mode):
    with open(name, mode) as file:
        file.write(str(draw.randrange(1000)))


def read(name):
    with open(name) as file:
        return file.read()


def by_descriptor(name):
    folder = os.open(os.path.dirname(name), os.O_RDONLY)
    try:
        os.unlink(os.path.basename(name), dir_fd=folder)
    finally:
        os.close(folder)


def everything(top):
    for entry in sorted(os.scandir(top), key=lambda entry: entry.name):
        if entry.is_symlink():
            yield entry.name, "->", os.readlink(entry), os.path.exists(entry)
        elif entry.is_dir():
            yield entry.name, list(everything(entry.path))
        else:
            yield entry.name, read(entry), stat.S_IMODE(entry.stat().st_mode)


OPERATIONS = {
    "write": lambda: write(path(), draw.choice(["w", "a", "r+", "x"])),
    "read": lambda: read(path()),
    "list": lambda: sorted(os.listdir(path())),
    "truncate": lambda: os.truncate(path(), draw.randrange(3)),
    "unlink": lambda: os.unlink(path()),
    "unlink by descriptor": lambda: by_descriptor(path()),
    "rmdir": lambda: os.rmdir(path()),
    "rmtree": lambda: shutil.rmtree(path()),
    "mkdir": lambda: os.mkdir(path()),
    "rename": lambda: os.rename(path(), path()),
    "copy": lambda: bool(shutil.copy2(path(), path())),
    "symlink": lambda: os.symlink(draw.choice(["a", "b", "c/d", "d/a"]), path()),
}
for name in draw.choices(list(OPERATIONS), [4, 2, 1, 1, 1, 1, 1, 0.5, 3, 5, 1, 1], k=int(sys.argv[3])):
    try:
        print(name, OPERATIONS[name]())
    except OSError as error:
        print(name, errno.errorcode.get(error.errno, "refused by shutil"))
print(list(everything("top")), list(everything(own)))
