"""Becomes `sitecustomize.py` on each host: loads the probe, then the sitecustomize that it hides."""

import importlib.machinery
import importlib.util
import os
import sys


def _load_probe() -> None:
    # Helper programs of a job may run on any Python.
    if sys.version_info >= (3, 10):  # noqa: UP036
        if os.environ.keys() & {"TRAINQUAKE_NOTE_IMPORTS", "TRAINQUAKE_WARM_PARENTS"}:
            from trainquake.host.startup import handover

            handover.start()
        if "TRAINQUAKE_GUARD" in os.environ:
            from trainquake.host.guard.caller import dump_stack_on_request

            dump_stack_on_request()
        from trainquake.host import probe
        from trainquake.host.probe import imports
        from trainquake.host.system import proxies

        imports.after("urllib.request", proxies.keep_urllib_current)
        probe.install()


def _load_hidden() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    others = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    try:
        _load_probe()
    finally:
        _load_hidden()
