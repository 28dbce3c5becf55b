"""Builds the RCCL interposer on the controller, so that hosts need no compiler."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from trainquake.errors import Unsupported

SOURCE = Path(__file__).parents[1] / "injectors" / "interposer.c"
FLAGS = ["-shared", "-fPIC", "-O2", "-nostdlib", "-fno-stack-protector", "-fvisibility=hidden"]


@functools.cache
def interposer() -> bytes:
    found = next(filter(shutil.which, ("cc", "gcc", "clang")), None)
    compiler = shlex.split(os.environ.get("CC", "")) or ([found] if found else [])
    if not compiler:
        raise Unsupported("there is no C compiler here to build the interposer; install gcc, or set CC")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "interposer.so")
        try:
            subprocess.run(
                [*compiler, *FLAGS, SOURCE, "-o", library], check=True, capture_output=True, text=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            said = (getattr(error, "stderr", "") or str(error)).strip().splitlines()[0]
            raise Unsupported(f"{compiler[0]} could not build the interposer: {said}") from None
        return library.read_bytes()
