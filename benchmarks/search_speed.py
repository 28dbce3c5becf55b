"""How soon the search finds defects that it knows nothing of, beside plans chosen uniformly at random."""

import argparse
import tempfile
from pathlib import Path

from targets import leave, report

from trainquake import Expect, Job, Profile, Scenario
from trainquake.explore.search.searcher import Searcher

TIMEOUTS = {"heartbeat": "700ms", "collective": "1s", "join": "1500ms", "quorum": "15s"}
#: A job with no faults, and what is in the name of the defect's symptom. The crash would hide the livelock.
DEFECTS = {
    "crash": (
        Job(options={"layers": 1, "without": ["ddp-survivor-crash"]}, timeouts=TIMEOUTS),
        "torchft/ddp.py",
    ),
    "livelock": (Job(options={"layers": 1}, timeouts=TIMEOUTS), "livelock"),
    "fork": (
        Job(
            replicas=2, min_replicas=1, sync="diloco", sync_every=20, options={"layers": 1}, timeouts=TIMEOUTS
        ),
        "forked",
    ),
}


def find(defect: str, seed: int, guided: bool, budget: float, folder: Path) -> bool:
    job, sign = DEFECTS[defect]
    searcher = Searcher(
        Scenario(job=job, expect=Expect(max_stall="5s", max_recovery="10s")), Profile(), lambda line: None, []
    )
    searcher.search(folder, budget, seed, guided, enough=lambda finding: sign in finding.symptom.name)
    others = [name for name in searcher.findings if sign not in name]
    found = next((each for name, each in searcher.findings.items() if sign in name), None)
    story = f"not found in {searcher.verdicts.total()} runs"
    if found is not None:
        shrunk = (
            f"{len(found.faults)} fault(s) after {found.shrunk_after:.0f} s"
            if found.shrunk_after
            else "not shrunk in time"
        )
        story = f"found after {found.found_after:.0f} s, {shrunk}"
    print(
        f"{defect}, {'guided' if guided else 'random'}, seed {seed}: {story}; also found: {others}",
        flush=True,
    )
    fewest = 2 if defect == "fork" else 1
    return found is not None and len(found.faults) <= fewest and (found.shrunk_after or budget + 1) <= budget


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("defects", nargs="*", default=list(DEFECTS))
    parser.add_argument("--ways", nargs="*", default=["guided", "random"], choices=["guided", "random"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--budget", type=float, default=300)
    asked, parent = parser.parse_args(), Path(tempfile.mkdtemp(prefix="search-speed-"))
    for name in asked.defects:
        for way in asked.ways:
            found = sum(
                find(name, seed, way == "guided", asked.budget, parent / f"{name}-{way}-{seed}")
                for seed in range(asked.seeds)
            )
            least = 0.8 * asked.seeds if way == "guided" and name != "fork" else None
            report(f"{name}, {way}: seeds that found it and shrank it", found, least=least)
    leave()
