"""For `probe_overhead.py`: starts two trainers, one with no probe, which take turns at a step."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from trainquake.host.adapters.torchft.hooks import lighthouse_server

WARM_UP = 10
#: After each step, so that the agent and the controller do not slow the plain twin with the other's events.
REST = 0.01


def train(settings: str) -> None:
    """Takes a step for each line that it reads, and prints its seconds."""
    from trainquake.host.workloads.tiny_llama.train import Trainer

    trainer = Trainer(SimpleNamespace(**json.loads(settings)))
    model = trainer.replicated()
    for _ in sys.stdin:
        began = time.perf_counter()
        trainer.manager.start_quorum()
        trainer.backward(model)
        assert trainer.manager.should_commit()
        trainer.update()
        print(time.perf_counter() - began, flush=True)


def alternate(settings: str, answer: str, first: str, borrower: str, steps: str) -> None:
    """The `borrower` uses the run's lighthouse, and the other twin one of this process's."""
    lighthouse = lighthouse_server()(bind="0.0.0.0:0", min_replicas=1, quorum_tick_ms=20)
    plain = {name: value for name, value in os.environ.items() if not name.startswith("TRAINQUAKE_")}
    plain["MASTER_PORT"], probed = str(int(plain["MASTER_PORT"]) + 1), dict(os.environ)
    (probed if borrower == "plain" else plain)["TORCHFT_LIGHTHOUSE"] = lighthouse.address()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    order = 1 if first == "plain" else -1
    twins = [
        subprocess.Popen([sys.executable, __file__, settings], env=env, **pipes)
        for env in (plain, probed)[::order]
    ]

    def step(twin: subprocess.Popen[str]) -> float:
        time.sleep(REST)
        print(file=twin.stdin, flush=True)
        return float(twin.stdout.readline())

    pairs = [[step(twin) for twin in twins][::order] for _ in range(int(steps))]
    Path(answer).write_text(json.dumps(pairs[WARM_UP:]))
    for twin in twins:
        twin.communicate()


if __name__ == "__main__":
    (alternate if sys.argv[2:] else train)(*sys.argv[1:])
    sys.stdout.flush()
    os._exit(0)
