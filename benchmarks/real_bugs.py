"""`trainquake resume` on public bugs, in the real library, at the release before the fix and the one after.

bugs/catalog.toml has the bugs. A bug is caught if the release before fails with a cause of the bug's kind.
Any failure of the release after is a false alarm, unless the catalog says that a defect remains there.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bugs.environments import folder_for
from targets import leave, report

BUGS = Path(__file__).with_name("bugs")
#: What a finding has to say, for a bug of each kind.
CAUSES = {
    "data": r"data position|another batch|were repeats|each sample once",
    "scheduler": r"scheduler|learning rate",
    "optimizer": r"optimizer",
    "random-state": r"random state",
    "other-state": r"not loaded|not saved|not restored|another value|other contents",
    "steps": r"ended at step|went on to step|trained on|another batch|went back too far|accumulation",
    "crash": r"cannot start again|crash",
    "hang": r"hung|hangs",
    "storage": r"cannot start again|is not what was held|went back too far",
}
Bug = dict[str, Any]


@dataclass(frozen=True)
class Verdict:
    verdict: str
    summary: str
    #: Each finding's cause and sentence.
    failures: list[str]
    warnings: list[str]
    seconds: float


def variables(bug: Bug, packages: list[str]) -> dict[str, str]:
    return os.environ | bug.get("env", {}) | {"PYTHONPATH": str(folder_for(packages))}


def judge(bug: Bug, packages: list[str], folder: Path, options: list[str]) -> Verdict:
    env, began = variables(bug, packages), time.monotonic()
    resume = [
        sys.executable,
        "-m",
        "trainquake",
        "resume",
        f"--out={folder}",
        *options,
        *bug.get("options", ()),
    ]
    with Path(f"{folder}.log").open("w") as log:
        subprocess.run([*resume, "--", *bug["command"]], cwd=BUGS, env=env, stdout=log, stderr=log)
    if not (folder / "result.json").exists():
        return Verdict(
            "refused", Path(log.name).read_text().splitlines()[-1], [], [], time.monotonic() - began
        )
    result = json.loads((folder / "result.json").read_text())
    said = [(each["severity"], f"{each['cause']}: {each['summary']}") for each in result["findings"]]
    failures, warnings = ([text for own, text in said if own == severity] for severity in ("fail", "warning"))
    return Verdict(result["verdict"], result["summary"], failures, warnings, time.monotonic() - began)


def outcome(bug: Bug, before: Verdict) -> str:
    def is_named(findings: list[str]) -> bool:
        return any(re.search(CAUSES[bug["kind"]], text) for text in findings)

    if before.failures:
        return "caught" if is_named(before.failures) else "failed for another cause"
    # Every job that does not sync or check its files gets those two warnings.
    warnings = [text for text in before.warnings if not text.startswith("does not survive")]
    return (
        "only warned of" if is_named(warnings) else "missed" if before.verdict == "pass" else before.verdict
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the bugs' names")
    parser.add_argument("--quick", action="store_true", help="pass that on to trainquake resume")
    parser.add_argument("--jobs", type=int, default=1, help="how many bugs to run at a time")
    args = parser.parse_args()
    catalog = tomllib.loads((BUGS / "catalog.toml").read_text())["bug"]
    if not (bugs := [bug for bug in catalog if re.search(args.only, bug["name"])]):
        parser.error("that leaves nothing to run")
    out = Path("reports", f"real-bugs-{time.strftime('%Y%m%d-%H%M%S')}").absolute()
    out.mkdir(parents=True)

    def measure(bug: Bug) -> tuple[Verdict, Verdict]:
        before, after = (
            judge(bug, bug[f"packages_{release}"], out / f"{bug['name']}-{release}", ["--quick"] * args.quick)
            for release in ("before", "after")
        )
        print(f"{bug['name']}: {outcome(bug, before)} ({before.seconds + after.seconds:.0f} s)")
        print(f"    {bug['before']}: {before.summary}\n    {bug['after']}: {after.summary}", flush=True)
        return before, after

    with ThreadPoolExecutor(args.jobs) as pool:
        measured = list(zip(bugs, pool.map(measure, bugs), strict=True))
    print("\n| Library | Bug | Before the fix | After it |\n|---|---|---|---|")
    for bug, (before, after) in measured:
        row = f"{bug['before']}: {outcome(bug, before)} | {bug['after']}: {after.verdict}"
        print(f"| {bug['library']} | [{bug['title']}]({bug['url']}) | {row} |")
    caught = sum(outcome(bug, before) == "caught" for bug, (before, _) in measured)
    report(f"caught with the right cause, {caught} of {len(bugs)}", 100 * caught / len(bugs), "%", least=90)
    alarms = sum(after.verdict == "fail" and "remains" not in bug for bug, (_, after) in measured)
    report("false alarms on fixed releases", alarms, most=0)
    print(f"The reports are in {out}")
    leave()


if __name__ == "__main__":
    main()
