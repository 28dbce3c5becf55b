"""The time from `trainquake run` to its verdict, with an empty cache, against an earlier commit.

The job is a command that ends with a pass, with `loss-parity` on. The two versions take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tomlkit
from targets import leave, report

ROOT = Path(__file__).parents[1]


def seconds(code: Path, scenario: Path) -> tuple[float, int]:
    """Also returns the exit status."""
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"PYTHONPATH": str(code / "harness"), "TRAINQUAKE_CACHE": f"{folder}/cache"}
        argv = [sys.executable, "-m", "trainquake", "run", str(scenario), "--out", f"{folder}/run"]
        began = time.monotonic()
        status = subprocess.run(argv, env=env, stdout=subprocess.DEVNULL, check=False).returncode
        return time.monotonic() - began, status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="c0c1b19")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "command", nargs="*", default=["python", str(ROOT / "tests/jobs/trainer.py"), "--seed={seed}"]
    )
    asked = parser.parse_args()
    job = {"command": asked.command, "replicas": 3, "steps": 50, "timeouts": {"heartbeat": 2, "join": 4}}
    with tempfile.TemporaryDirectory() as name:
        scenario = Path(name, "scenario.toml")
        scenario.write_text(
            tomlkit.dumps({"job": job, "faults": [{"kind": "kill", "target": "replica:2", "at_step": 25}]})
        )
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", asked.commit])
        subprocess.run(["tar", "-x", "-C", name], input=archive, check=True)
        rounds = [[seconds(code, scenario) for code in (Path(name), ROOT)] for _ in range(asked.rounds)]
    medians = []
    for version, runs in zip((asked.commit, "now"), zip(*rounds, strict=True), strict=True):
        medians.append(statistics.median(length for length, _ in runs))
        print(
            f"{version}: " + ", ".join(f"{length:.1f} s with exit status {status}" for length, status in runs)
        )
    report(f"time to the verdict, over that of {asked.commit}", medians[1] / medians[0], most=0.5)
    leave()


if __name__ == "__main__":
    main()
