"""Crash points a minute, by `trainquake resume` and by ckpt-chaos, on the same job: `make bench-resume`.

Each tool's whole run is timed. Of trainquake's tries only the kills at file operations count, and each
distinct state only once, though its time has the other tries in it too.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

from targets import leave, report

JOB = [sys.executable, str(Path(__file__).parents[1] / "examples/resume/accelerate_job.py"), "--out"]


def minutes(*arguments: object) -> float:
    began = time.monotonic()
    subprocess.run([sys.executable, "-m", *map(str, arguments)], stdout=subprocess.DEVNULL, check=False)
    return (time.monotonic() - began) / 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=30, help="the most that ckpt-chaos is to try")
    points = parser.parse_args().points
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        own = minutes("trainquake", "resume", "--out", folder / "own", "--", *JOB, "{run_dir}/ck")
        tries = json.loads((folder / "own/result.json").read_text())["tries"]
        kills = [each for each in tries if each["is_built"] and each["name"].startswith("kill")]
        tried = sum(not each["same_as"] for each in kills)
        flags = ["--max-points", points, "--work", folder / "peer", "--junit", folder / "peer.xml"]
        peers = minutes("ckpt_chaos", "run", *flags, "--", *JOB, "{out}/ck")
        theirs = len(list(ElementTree.parse(folder / "peer.xml").iter("testcase")))
    report(
        f"trainquake: {tried} distinct of {len(kills)} crash points, and {len(tries)} tries in all, in",
        own,
        " min",
    )
    report(f"ckpt-chaos: {theirs} crash points in", peers, " min")
    report("crash points a minute, over ckpt-chaos's", tried / own / (theirs / peers), "×", least=5)
    leave()


if __name__ == "__main__":
    main()
