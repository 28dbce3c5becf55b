"""A warm parent for one Python process of a user's command. `startup/handover.py` sends it the requests."""

import atexit
import os
import runpy
import sys
import threading
from collections.abc import Iterator

from trainquake.host import probe
from trainquake.host.protocol.messages import Execute
from trainquake.host.startup.handover import script_arguments
from trainquake.host.warm_parent import serve


def main() -> None:
    given = set(os.environ)
    set_by_imports = {}

    def modules() -> Iterator[str]:
        with open(sys.argv[1]) as file:
            yield from file.read().split()
        set_by_imports.update({name: value for name, value in os.environ.items() if name not in given})

    def become(request: Execute) -> None:
        os.environ.update(set_by_imports | request.env)
        _run_as_python_would(request.argv)

    serve(int(sys.argv[2]), modules(), become)


def _run_as_python_would(argv: list[str]) -> None:
    first, *rest = script_arguments(argv)
    sys.orig_argv, status = argv, 0
    probe.begin()
    try:
        if first == "-m":
            sys.argv, sys.path[0] = rest, os.getcwd()
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv, sys.path[0] = [first, *rest], os.path.dirname(os.path.realpath(first))
            runpy.run_path(os.path.abspath(first), run_name="__main__")
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    # A save may still be under way on another thread.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.exit(status)
