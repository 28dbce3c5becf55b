"""The time from `trainquake run` to its verdict, with an empty cache, against a plain run of the job.

The command gets one kill, with `loss-parity` on, and has to pass. A plain run is the same replicas and a
lighthouse, with no trainquake and no fault. The two take turns. The command has to take `--steps=N`.
Nothing keeps a plain run's own servers on loopback, so run this on a machine that strangers cannot reach.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import tomlkit
from targets import leave, report
from torch.distributed import TCPStore

ROOT = Path(__file__).parents[1]
REPLICAS, STEPS = 3, 50
HEARTBEAT_SECONDS, JOIN_SECONDS = 2, 4
LONGEST_SECONDS = 600


def under_trainquake(command: list[str]) -> None:
    timeouts = {"heartbeat": HEARTBEAT_SECONDS, "join": JOIN_SECONDS}
    job = {
        "command": command,
        "folder": os.getcwd(),
        "replicas": REPLICAS,
        "steps": STEPS,
        "timeouts": timeouts,
    }
    kill = {"kind": "kill", "target": f"replica:{REPLICAS - 1}", "at_step": STEPS // 2}
    with tempfile.TemporaryDirectory() as folder:
        scenario = Path(folder, "scenario.toml")
        scenario.write_text(tomlkit.dumps({"job": job, "faults": [kill]}))
        argv = [sys.executable, "-m", "trainquake", "run", str(scenario), "--out", f"{folder}/run"]
        env = os.environ | {"TRAINQUAKE_CACHE": f"{folder}/cache"}
        subprocess.run(argv, env=env, stdout=subprocess.DEVNULL, check=True)


def plain(command: list[str]) -> None:
    argv = [*(word.replace("{seed}", "0") for word in command), f"--steps={STEPS}"]
    address = f"127.0.0.1:{free_port()}"
    lighthouse = [
        str(Path(sys.executable).with_name("torchft_lighthouse")),
        f"--bind={address}",
        # So that none trains alone, as none does under trainquake.
        f"--min_replicas={REPLICAS}",
        f"--heartbeat_timeout_ms={HEARTBEAT_SECONDS * 1000}",
        f"--join_timeout_ms={JOIN_SECONDS * 1000}",
        "--quorum_tick_ms=20",
    ]
    # As torchrun would serve them.
    stores = [TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) for _ in range(REPLICAS)]
    with ExitStack() as stack:
        stack.enter_context(started(lighthouse, {}))
        replicas = [
            stack.enter_context(started(argv, variables(replica, address, store.port)))
            for replica, store in enumerate(stores)
        ]
        if any(replica.wait(LONGEST_SECONDS) for replica in replicas):
            sys.exit("the plain run failed")


def variables(replica: int, lighthouse: str, store_port: int) -> dict[str, str]:
    return {
        "TORCHFT_LIGHTHOUSE": f"http://{lighthouse}",
        "REPLICA_GROUP_ID": str(replica),
        "NUM_REPLICA_GROUPS": str(REPLICAS),
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        **dict.fromkeys(("MASTER_ADDR", "PET_MASTER_ADDR"), "127.0.0.1"),
        "MASTER_PORT": str(store_port),
        "PET_MASTER_PORT": str(free_port()),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


@contextmanager
def started(argv: list[str], env: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(argv, env=os.environ | env, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "command", nargs="*", default=["python", str(ROOT / "tests/jobs/trainer.py"), "--seed={seed}"]
    )
    asked = parser.parse_args()
    times: dict[str, list[float]] = {"plain": [], "under trainquake": []}
    for _ in range(asked.rounds):
        for name, run in zip(times, (plain, under_trainquake), strict=True):
            began = time.monotonic()
            run(asked.command)
            times[name].append(time.monotonic() - began)
    for name, lengths in times.items():
        print(f"{name}: " + ", ".join(f"{length:.1f} s" for length in lengths))
    ratio = statistics.median(times["under trainquake"]) / statistics.median(times["plain"])
    report("time to the verdict, over that of a plain run", ratio)
    leave()


if __name__ == "__main__":
    main()
