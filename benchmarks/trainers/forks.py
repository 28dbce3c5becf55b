"""Runs scripts with no trainquake, each in a fork of one process that has imported torch."""

from __future__ import annotations

import contextlib
import json
import os
import random
import runpy
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

#: A script that takes longer gets SIGALRM.
_PATIENCE = 180
#: Imports all that a plain trainer may, including what torch imports only on first use.
WARM_UP = """
import numpy.random, s3fs, safetensors.torch, torch, torchdata.stateful_dataloader
import torch.distributed.checkpoint.state_dict

model = torch.nn.Linear(2, 2)
optimizer = torch.optim.AdamW(model.parameters())
for backend in ("eager", "aot_eager"):
    torch.compile(model, backend=backend)(torch.ones(2)).sum().backward()
    optimizer.step()
"""


class Forks:
    def __init__(self) -> None:
        env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        self._server = subprocess.Popen(
            [sys.executable, __file__], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def run(self, argv: list[str], ranks: list[dict[str, str]], entropy: int, output: Path) -> list[int]:
        """Starts a process with each set of variables, and returns their exit codes.

        The global generators start from `entropy` and the rank, so that even an unseeded script repeats.
        """
        assert self._server.stdin and self._server.stdout
        request = {"argv": argv, "ranks": ranks, "entropy": entropy, "output": str(output)}
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return list(json.loads(self._server.stdout.readline()))

    def close(self) -> None:
        self._server.communicate()


def _serve() -> None:
    import gc

    # This folder's modules must not hide any that a script imports.
    del sys.path[0]
    exec(WARM_UP, {})
    sys.modules["torch"].compiler.reset()
    gc.freeze()
    for line in sys.stdin:
        request = json.loads(line)
        children = [os.fork() or _become(request, rank) for rank in range(len(request["ranks"]))]
        codes = []
        for child in children:
            # Its loader's workers go with it. Until it is reaped, no other group can have its number.
            os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)
            codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        print(json.dumps(codes), flush=True)


def _become(request: dict[str, Any], rank: int) -> NoReturn:
    code = 1
    try:
        os.setpgid(0, 0)
        signal.alarm(_PATIENCE)
        output = os.open(request["output"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.environ.update(request["ranks"][rank])
        for seed in (random.seed, sys.modules["numpy.random"].seed, sys.modules["torch"].manual_seed):
            seed(100 * request["entropy"] + rank)
        sys.argv = request["argv"]
        runpy.run_path(sys.argv[0], run_name="__main__")
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(code)


if __name__ == "__main__":
    _serve()
