"""How often each known defect shows. Give names to run only those."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import trainquake
from trainquake.judge.symptom import first_symptom
from trainquake.scenario.loading import ready_scenarios

if __name__ == "__main__":
    known = [name.removeprefix("defect-") for name in ready_scenarios() if name.startswith("defect-")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=known)
    parser.add_argument("--runs", type=int, default=5)
    asked, parent = parser.parse_args(), Path(tempfile.mkdtemp(prefix="defect-rates-"))
    for name in asked.names:
        runs = (
            trainquake.run(f"defect-{name}", out=parent / f"{name}-{number}") for number in range(asked.runs)
        )
        seen = Counter(
            (symptom.name if (symptom := first_symptom(run.timeline, run.result)) else run.verdict)
            for run in runs
        )
        print(
            f"{name}: " + "; ".join(f"{what} in {count} of {asked.runs}" for what, count in seen.items()),
            flush=True,
        )
