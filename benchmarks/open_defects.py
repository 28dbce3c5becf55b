"""Runs each defect of bugs/open.toml: its reproducer, and `trainquake resume --quick` on its job.

To see whether a release has fixed one, change its `packages`.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import time
import tomllib
from pathlib import Path

from real_bugs import BUGS, judge, variables

REPRODUCERS = Path(__file__).parents[1] / "examples/defects"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the defects' names")
    args = parser.parse_args()
    catalog = tomllib.loads((BUGS / "open.toml").read_text())["defect"]
    if not (defects := [defect for defect in catalog if re.search(args.only, defect["name"])]):
        parser.error("that leaves nothing to run")
    out = Path("reports", f"open-defects-{time.strftime('%Y%m%d-%H%M%S')}").absolute()
    out.mkdir(parents=True)
    for defect in defects:
        name, packages = defect["name"], defect["packages"]
        script = REPRODUCERS / f"{name.replace('-', '_')}.py"
        with (out / f"{name}-reproducer.log").open("w") as log:
            env = variables(defect, packages)
            status = subprocess.run([sys.executable, script], env=env, stdout=log, stderr=log).returncode
        verdict = judge(defect, packages, out / name, ["--quick"])
        print(
            f"{name}: its reproducer exits with {status}\n    {verdict.verdict}: {verdict.summary}",
            flush=True,
        )
    print(f"The reports are in {out}")


if __name__ == "__main__":
    main()
