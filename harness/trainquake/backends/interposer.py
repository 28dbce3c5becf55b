"""Builds the libraries that are preloaded into a job on the controller, so that hosts need no compiler."""

from __future__ import annotations

import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from trainquake.errors import Unsupported

_HOST = Path(__file__).parents[1] / "host"
SOURCE = _HOST / "injectors" / "interposer.c"
FLAGS = ["-shared", "-fPIC", "-O2", "-nostdlib", "-fno-stack-protector", "-fvisibility=hidden"]
#: Before glibc 2.34, a program such as cp has no dlsym of its own.
_DLSYM = ("-Wl,--no-as-needed", "-l:libdl.so.2")
#: Binding a symbol at its first call takes kilobytes of the caller's stack.
_BIND_NOW = "-Wl,-z,now"
#: For trainquake's own tests. With this variable set, every library is built with ASan and UBSan.
SANITIZE = "TRAINQUAKE_SANITIZE"
_SANITIZED = [
    *(flag for flag in FLAGS if flag != "-nostdlib"),
    *("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    _HOST / "startup" / "sanitizer_options.c",
]


def interposer() -> bytes:
    """The one in front of RCCL or NCCL."""
    return _built(SOURCE)


def storage_interposer() -> bytes:
    return _built(_HOST / "storage" / "interposer.c", *_DLSYM, _BIND_NOW)


def network_interposer() -> bytes:
    return _built(*sorted((_HOST / "network").glob("*.c")), *_DLSYM, "-l:libpthread.so.0", _BIND_NOW)


def loopback_library() -> bytes:
    """The one that keeps a local run's servers on loopback."""
    return _for_listeners("loopback.c")


def admission_library() -> bytes:
    """The one that lets servers admit only the run's own hosts and user."""
    return _for_listeners("admission.c")


def _for_listeners(main: str) -> bytes:
    sources = (_HOST / "network" / "listeners" / name for name in (main, "endpoints.c", "kernel.c"))
    return _built(*sources, _HOST / "network" / "children.c", *_DLSYM, _BIND_NOW)


def guard_interposer() -> bytes:
    """The one that shows a job its private copies. It is empty with no compiler: the kernel guards alone."""
    try:
        return _built(*sorted((_HOST / "guard").glob("*.c")), *_DLSYM, _BIND_NOW)
    except Unsupported:
        return b""


def python_path_keeper() -> bytes:
    """The one that keeps the probe on PYTHONPATH. It is empty with no compiler: few jobs need it."""
    try:
        return _built(_HOST / "startup" / "python_path.c", *_DLSYM)
    except Unsupported:
        return b""


def why_not_built(library: Callable[[], bytes]) -> str:
    try:
        library()
    except Unsupported as error:
        return str(error)
    return ""


@functools.cache
def _built(*inputs: Path | str) -> bytes:
    found = next(filter(shutil.which, ("cc", "gcc", "clang")), None)
    compiler = shlex.split(os.environ.get("CC", "")) or ([found] if found else [])
    if not compiler:
        raise Unsupported("there is no C compiler here to build the interposer; install gcc, or set CC")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "interposer.so")
        flags = _SANITIZED if os.environ.get(SANITIZE) else FLAGS
        try:
            subprocess.run(
                # On ARM, atomic operations are calls into the compiler's own static library.
                [*compiler, *flags, *inputs, "-lgcc", "-o", library],
                check=True,
                capture_output=True,
                text=True,
            )
        except (OSError, subprocess.CalledProcessError) as error:
            said = (getattr(error, "stderr", "") or str(error)).strip().splitlines()[0]
            raise Unsupported(f"{compiler[0]} could not build the interposer: {said}") from None
        return library.read_bytes()
