"""How often trainquake's verdict is right, on generated trainers whose own records give the truth.

It exits with 1 on any false pass or false failure, and with 2 if the generator has a bug. Each trainer that
shows a problem is kept under reports/accuracy-SEED/.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path

from targets import leave, report
from trainers.generator import FAMILIES, generate
from trainers.lane import Case, Lane
from trainers.trainer import AmbiguousTruth, GeneratorBug

VERDICTS = ("pass", "fail", "inconclusive")


def work(seed: int, kept: Path, pipe: Connection) -> None:
    """Answers each index with its case, None if it is left out, or an error's text, until it gets None."""
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="accuracy-") as folder,
    ):
        # No baseline of another benchmark's may serve here.
        os.environ["TRAINQUAKE_CACHE"] = f"{folder}/cache"
        Path(folder, "job").mkdir()
        with contextlib.closing(Lane(seed, Path(folder, "job"), kept)) as lane:
            for index in iter(pipe.recv, None):
                try:
                    pipe.send(lane.measure(index))
                except AmbiguousTruth as error:
                    print(f"{index:03} is left out, with no verdict: {error}", flush=True)
                    pipe.send(None)
                except GeneratorBug as error:
                    pipe.send(str(error))
                except Exception:
                    pipe.send(f"trainer {index} could not be measured:\n{traceback.format_exc()}")


def measure(seed: int, indices: list[int], jobs: int, kept: Path) -> Iterator[Case]:
    waiting, lanes = iter(indices), {}
    for _ in indices[:jobs]:
        ours, theirs = multiprocessing.Pipe()
        lanes[ours] = multiprocessing.Process(target=work, args=(seed, kept, theirs))
        lanes[ours].start()
        theirs.close()
        ours.send(next(waiting))
    try:
        for _ in indices:
            pipe = wait(list(lanes))[0]
            assert isinstance(pipe, Connection)
            case = pipe.recv()
            if isinstance(case, str):
                print(case, file=sys.stderr)
                sys.exit(2)
            if (index := next(waiting, None)) is not None:
                pipe.send(index)
            if case:
                yield case
    finally:
        for pipe, process in lanes.items():
            with contextlib.suppress(OSError):
                pipe.send(None)
            process.join()


def print_table(cases: list[Case]) -> None:
    print(
        f"\n{'family':<9}{'truth':<7}{''.join(f'{verdict:>14}' for verdict in VERDICTS)}{'right cause':>14}"
    )
    for family in (*FAMILIES, "all"):
        for truth in ("pass", "fail"):
            own = [
                case
                for case in cases
                if family in (case.trainer.family, "all") and case.truth.verdict == truth
            ]
            counts = Counter(case.judgement.verdict for case in own)
            named = f"{sum(not case.problem for case in own)} of {counts['fail']}" if truth == "fail" else ""
            row = "".join(f"{counts[verdict]:>14}" for verdict in VERDICTS)
            print(f"{family:<9}{truth:<7}{row}{named:>14}".rstrip())
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--only", type=lambda text: list(map(int, text.split(","))), help="such as 3,17")
    parser.add_argument("--family", choices=FAMILIES, help="leave out the trainers of the other")
    parser.add_argument("--jobs", type=int, default=1, help="how many trainers to run at a time")
    parser.add_argument("--verbose", action="store_true", help="print a line on every trainer")
    args = parser.parse_args()
    indices = list(dict.fromkeys(args.only or range(args.count)))
    indices = [index for index in indices if args.family in (None, generate(args.seed, index).family)]
    if not indices or args.jobs < 1:
        parser.error("that leaves nothing to run")

    kept, began, cases = Path("reports", f"accuracy-{args.seed}").absolute(), time.monotonic(), []
    for case in measure(args.seed, indices, args.jobs, kept):
        cases.append(case)
        if case.problem or args.verbose:
            what = f"{case.trainer.family}, {case.seconds:.0f} s"
            print(f"{case.index:03} {case.problem or 'right'} ({what}) | {case}", flush=True)

    if not cases:
        sys.exit("every trainer was left out")
    print_table(cases)
    problems = Counter(case.problem for case in cases)
    report("false passes", problems["false pass"], most=0)
    report("false failures", problems["false failure"], most=0)
    report("inconclusive", 100 * problems["inconclusive"] / len(cases), "%")
    if found := sum(case.truth.verdict == case.judgement.verdict == "fail" for case in cases):
        report("right cause", 100 * (1 - problems["wrong cause"] / found), "%")
    report(f"time for {len(cases)} trainers", (time.monotonic() - began) / 60, " min")
    if any(problems):
        print(f"The trainers that showed a problem are in {kept}")
    leave()


if __name__ == "__main__":
    main()
