"""A trainer for `probe_overhead.py`. It starts a twin with no probe, and the two take turns at a step."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from trainquake.probe.torchft_api import lighthouse_server
from trainquake.workloads.tiny_llama.train import Trainer

STEPS = 70


def main(settings: str, answer: str) -> None:
    trainer = Trainer(SimpleNamespace(**json.loads(settings)))
    model = trainer.replicated()

    def step() -> float:
        began = time.perf_counter()
        trainer.manager.start_quorum()
        trainer.backward(model)
        assert trainer.manager.should_commit()
        trainer.update()
        return time.perf_counter() - began

    if "TRAINQUAKE_INCARNATION" not in os.environ:
        for _ in sys.stdin:
            print(step(), flush=True)
        os._exit(0)
    lighthouse = lighthouse_server()(bind="0.0.0.0:0", min_replicas=1, quorum_tick_ms=20)
    env = {name: value for name, value in os.environ.items() if not name.startswith("TRAINQUAKE_")}
    env |= {"TORCHFT_LIGHTHOUSE": lighthouse.address(), "MASTER_PORT": str(int(env["MASTER_PORT"]) + 1)}
    twin = subprocess.Popen(
        [sys.executable, *sys.argv], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    pairs = []
    for _ in range(STEPS):
        print(file=twin.stdin, flush=True)
        pairs.append((float(twin.stdout.readline()), step()))
    Path(answer).write_text(json.dumps(pairs))
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
