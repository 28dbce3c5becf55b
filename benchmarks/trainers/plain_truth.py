"""The truth about a plain job, from its own records of runs with and without kills."""

from __future__ import annotations

import itertools
import json
import shutil
import signal
import socket
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainers import restarts
from trainers.forks import Forks
from trainers.trainer import SCRIPT, AmbiguousTruth, GeneratorBug, Trainer, Truth


@dataclass(frozen=True)
class _Stop:
    """How a start ends. By default it finishes."""

    kill: int = 0
    warning: int = 0
    #: Those of the next start, if they change.
    ranks: int = 0


class _WentWrong(Exception):
    """In a way that is a verdict on the job."""


@dataclass
class _Record:
    """What counts in the end: a step that was made again replaces the one that was lost."""

    #: By step, the samples of all ranks.
    samples: dict[int, list[str]] = field(default_factory=dict)
    #: By step and rank.
    weights: dict[tuple[int, int], str] = field(default_factory=dict)
    in_use: dict[tuple[int, int], str] = field(default_factory=dict)
    #: By file and path, each leaf of the checkpoints and of the final files.
    leaves: dict[tuple[str, str], Any] = field(default_factory=dict)
    #: The steps at which a start had another optimizer, scheduler or scaler than the one before it.
    not_restored: list[int] = field(default_factory=list)

    def add_start(self, ranks: list[list[dict[str, Any]]]) -> None:
        samples: dict[int, list[str]] = {}
        first = next((line["step"] for line in ranks[0] if "step" in line), 0)
        for rank, lines in enumerate(ranks):
            for line in lines:
                if "samples" in line:
                    samples.setdefault(line["step"], []).extend(map(str, line["samples"]))
                elif "weights" in line:
                    self.weights[line["step"], rank] = line["weights"]
                elif "file" in line:
                    self.leaves |= {(line["file"], path): leaf for path, leaf in line["leaves"].items()}
                else:
                    if (
                        line["step"] == first
                        and self.in_use.get((first, rank), line["in_use"]) != line["in_use"]
                    ):
                        self.not_restored.append(first)
                    self.in_use[line["step"], rank] = line["in_use"]
        self.samples |= {step: sorted(batch) for step, batch in samples.items()}


def plain_truth(trainer: Trainer, folder: Path, forks: Forks) -> Truth:
    """`folder` has the script. Raises `GeneratorBug` if that crashes."""
    experiments = _Experiments(trainer, folder, forks)
    kills = [save + 2 for save in range(trainer.save_every, trainer.steps - 2, trainer.save_every)]
    stops = [[_Stop(kill) for kill in kills[:2]], [_Stop()]]
    if trainer.restart == restarts.SIGNAL:
        stops.append([_Stop(warning=2 * trainer.save_every + trainer.save_every // 2)])
    if trainer.restart == restarts.RANKS:
        stops.append([_Stop(kills[0], ranks=1)])
    truths = map(experiments.truth_of, stops)
    truth = next(truths)
    if failure := next((each for each in itertools.chain([truth], truths) if each.verdict == "fail"), None):
        return failure
    for kill in kills:
        if (other := experiments.truth_of([_Stop(kill)])).verdict == "fail":
            raise AmbiguousTruth(f"only after a kill at step {kill}, {other.reason}")
    return truth


class _Experiments:
    def __init__(self, trainer: Trainer, folder: Path, forks: Forks) -> None:
        self._trainer, self._folder, self._forks = trainer, folder, forks
        self._whole, again = self._run([]), self._run([])
        self._whole_pinned: _Record | None = None
        if (self._whole.samples, self._whole.weights) != (again.samples, again.weights):
            raise GeneratorBug("two runs without a fault differ")
        #: Such as timestamps.
        self._volatile = {key[1] for key, leaf in self._whole.leaves.items() if again.leaves[key] != leaf}

    def truth_of(self, kills: list[_Stop]) -> Truth:
        try:
            killed = self._run(kills)
        except _WentWrong as error:
            return Truth("fail", str(error))
        if killed.not_restored:
            step = killed.not_restored[0]
            return Truth("fail", f"the optimizer, scheduler or scaler is not restored at step {step}")
        if kills[0].ranks:
            mistake = self._mistake_on_other_ranks(killed)
            return Truth("fail" if mistake else "pass", mistake or "each epoch has each sample once")
        if not self._difference(self._whole, killed):
            is_exact = not self._differing_leaves(self._whole, killed)
            return Truth("pass", "the outcome is the same" if is_exact else "only a saved number differs")
        if mistake := self._mistake_in_the_data(killed):
            return Truth("fail", mistake)
        self._whole_pinned = self._whole_pinned or self._run([], is_pinned=True)
        if difference := self._difference(self._whole_pinned, self._run(kills, is_pinned=True)):
            return Truth("fail", difference)
        return Truth("pass", "only the noise differs")

    def _difference(self, whole: _Record, killed: _Record) -> str:
        for step, batch in whole.samples.items():
            if killed.samples.get(step) != batch:
                return f"the samples differ at step {step}"
        for (step, rank), weights in whole.weights.items():
            if killed.weights.get((step, rank)) != weights:
                return f"the weights differ at step {step}"
        for file, path in self._differing_leaves(whole, killed):
            are_numbers = all(
                isinstance(run.leaves.get((file, path)), int | float) for run in (whole, killed)
            )
            if not (are_numbers and file.startswith("checkpoint")):
                return f"{path} differs in {file}"
        return ""

    def _differing_leaves(self, whole: _Record, killed: _Record) -> list[tuple[str, str]]:
        # A signal adds a checkpoint.
        files = {file for file, _ in whole.leaves}
        keys = [
            key for key in whole.leaves | killed.leaves if key[0] in files and key[1] not in self._volatile
        ]
        return [key for key in keys if whole.leaves.get(key) != killed.leaves.get(key)]

    def _mistake_in_the_data(self, killed: _Record) -> str:
        whole, epoch = self._whole.samples, self._trainer.epoch
        for step, batch in killed.samples.items():
            earlier = [other for other in range(1, step) if killed.samples.get(other) == batch]
            if earlier and batch != whole.get(step):
                return f"step {step} has the batch of step {earlier[0]}"
        for end in range(epoch, self._trainer.steps + 1, epoch) if epoch else ():
            steps = range(end - epoch + 1, end + 1)
            right, seen = (
                Counter(sample for step in steps for sample in run.get(step, ()))
                for run in (whole, killed.samples)
            )
            if right != seen:
                return f"the epoch that ends at step {end} is not covered once"
        return ""

    def _mistake_on_other_ranks(self, killed: _Record) -> str:
        rows = len({sample for batch in self._whole.samples.values() for sample in batch})
        samples = [sample for _, batch in sorted(killed.samples.items()) for sample in batch]
        epochs = (samples[first : first + rows] for first in range(0, len(samples), rows))
        return (
            "on one rank, an epoch has a sample twice"
            if any(len(set(own)) < len(own) for own in epochs)
            else ""
        )

    def _run(self, stops: list[_Stop], is_pinned: bool = False) -> _Record:
        trainer, work, record = self._trainer, self._folder / "truth", _Record()
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        argv, count = [str(self._folder / SCRIPT), "--out", str(work / "out")], trainer.ranks
        for start, stop in enumerate([*stops, _Stop()]):
            logs = [work / f"record-{start}-{rank}.log" for rank in range(count)]
            # One that trains on when it has finished may never end.
            shared = {"DIE_AT": str(stop.kill or trainer.steps + 1), "WARN_AT": str(stop.warning)}
            shared |= {"PIN_NOISE": "1" if is_pinned else "", "TMPDIR": str(work)}
            if trainer.ranks > 1:
                shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port(), "WORLD_SIZE": str(count)}
            ranks = [shared | {"RECORD": str(log), "RANK": str(rank)} for rank, log in enumerate(logs)]
            added = ["--resume"] if start and trainer.restart == restarts.FLAG else []
            codes = self._forks.run([*argv, *added], ranks, start, work / "output.log")
            if stop.warning and -signal.SIGALRM in codes:
                raise _WentWrong("it hangs after a signal")
            if start and stops[0] == _Stop() and any(codes):
                raise _WentWrong("when it has finished, it does not end on being started again")
            expected = -signal.SIGKILL if stop.kill else restarts.PREEMPTED if stop.warning else 0
            # One rank may notice that the other has died before it dies itself.
            if expected not in codes if expected else any(codes):
                if start and -signal.SIGKILL in codes:
                    raise _WentWrong("after a resume it goes on beyond its last step")
                output = "\n".join((work / "output.log").read_text().splitlines()[-25:])
                raise GeneratorBug(f"start {start + 1} ended with {codes}:\n{output}")
            lines = (log.read_text().splitlines() if log.exists() else [] for log in logs)
            record.add_start([list(map(json.loads, own)) for own in lines])
            count = stop.ranks or count
        shutil.rmtree(work)
        return record


def _free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])
