"""Gets the fault-free curves that `loss-parity` compares with: from the cache, a stored run or new runs."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import filelock
import msgspec
import platformdirs

from trainquake.backends.boot import host_side_files
from trainquake.errors import BadInput
from trainquake.history import store
from trainquake.history.store import Baseline, Curve
from trainquake.history.timeline import Timeline
from trainquake.judge.finding import Finding
from trainquake.judge.loss.loss_parity import (
    asks_about_the_loss,
    has_other_batches,
    is_settled_by_the_outcome,
    too_little_loss,
)
from trainquake.judge.running import run_check
from trainquake.runs import titan_log
from trainquake.runs.judging import check_names
from trainquake.runs.making import Launch, without_faults
from trainquake.scenario.plan import Plan
from trainquake.words import counted, listed

#: A user's command may read any variable. These change from run to run, and shape no training.
_VOLATILE = re.compile(
    r"_|OLDPWD|PWD|SHLVL|TERM.*|COLUMNS|LINES|(PYTEST|GITHUB|RUNNER|SSH|XDG|TMUX|BUILD|CI)(_.*)?"
)
#: A built-in workload reads only what its libraries do.
_LIBRARIES = re.compile(
    r"(TORCH|PYTORCH|ATEN|OMP|MKL|ONEDNN|DNNL|GLOO|NCCL|RCCL|CUDA|CUBLAS|HIP|ROC|HSA|LD_).*"
)
_OF_THE_ORCHESTRATOR = (
    *("orchestrator", "restart_delay", "restart_args", "restart_when_finished"),
    *("monarch", "checkpoint_every", "checkpoint_folder"),
)
#: How far a baseline goes beyond what is needed, since the next run may get a little further.
_MARGIN = 1.25
#: Together they show that each update was the right one, on data that came once, from equal states.
_RELATIONS = ("gradient-mean", "data-accounting", "replica-agreement")


class _CachedCurve(msgspec.Struct):
    curve: Curve
    #: The job ended by itself, so no longer curve is to be had.
    whole: bool


class _NoBaseline(Exception):
    pass


def stored_baseline(plan: Plan) -> Baseline | None:
    """The run that `expect.baseline` names. It is read before anything starts, so a bad one is bad input."""
    if plan.expect.baseline is None or "loss-parity" in plan.expect.skip:
        return None
    folder = Path(plan.folder, os.path.expanduser(plan.expect.baseline))
    try:
        if folder.is_file():
            return titan_log.baseline_from(folder, plan)
        run = Timeline.read(folder)
        curve = _curve_of(run)
        if run.recoveries:
            raise _NoBaseline("it had faults; give a run that had none")
        if run.plan.seed != plan.seed:
            raise _NoBaseline(f"its seed is {run.plan.seed}, and this run's is {plan.seed}; make them equal")
    except (BadInput, _NoBaseline) as error:
        where = "" if isinstance(error, BadInput) else f"{folder} cannot serve: "
        raise BadInput(f"{where}{error}", "expect.baseline") from None
    others = [each for each in (run.baseline.curves if run.baseline else []) if each.seed != plan.seed]
    return Baseline(curves=[curve, *others], source=f"the stored run {plan.expect.baseline}")


def automatic_baseline(plan: Plan, run: Timeline, launch: Launch, twin: Timeline | None) -> Baseline | None:
    """Comes after the run itself, which shows how many steps are needed and what the job reads.

    A twin that has been made already serves for the run's own seed.
    """
    if not needs_a_baseline(plan, run):
        return None
    if twin is None and may_do_without(plan) and _is_proved_by_relations(run):
        return Baseline(not_needed=True)
    seeds = seeds_of(plan)
    gathered = _Gathered(plan, run, launch, twin)
    try:
        # A run with no faults may serve as a later one's baseline, and then gives the spread too.
        gathered.add(seeds[:1] if plan.faults else seeds)
        # Other seeds can only widen the band.
        if _left_the_band(run_check("loss-parity", run)):
            gathered.add([seed for seed in seeds if seed not in gathered.curves])
        # No key covers all that a job may read, so a curve from the cache never fails or excuses a run.
        found = run_check("loss-parity", run)
        if gathered.cached and (found.verdict == "fail" or _left_the_band(found)):
            gathered.add(sorted(gathered.cached), anew=True)
    except _NoBaseline as error:
        return Baseline(problem=str(error))
    return run.baseline


def seeds_of(plan: Plan) -> list[int]:
    """All that its baselines may have. The first is the run's own."""
    most = plan.profile.baseline_runs if plan.expect.loss_tolerance == "auto" else 1
    return [plan.seed + offset for offset in range(most)]


def may_do_without(plan: Plan) -> bool:
    return plan.expect.run_baseline == "if-needed" and not asks_about_the_loss(plan.expect)


def _is_proved_by_relations(run: Timeline) -> bool:
    if not set(_RELATIONS) <= set(check_names(run.plan)):
        return False
    findings = (run_check(name, run) for name in _RELATIONS)
    return all(found.verdict == "pass" and not found.figures.get("only_the_allreduce") for found in findings)


def _left_the_band(found: Finding) -> bool:
    return bool(found.figures.get("outside") or found.figures.get("widened"))


def needs_a_baseline(plan: Plan, run: Timeline) -> bool:
    return "loss-parity" not in plan.expect.skip and not (
        has_other_batches(run) or too_little_loss(run, run.curve()) or is_settled_by_the_outcome(run)
    )


class _Gathered:
    """Keeps `run.baseline` at the curves so far."""

    def __init__(self, plan: Plan, run: Timeline, launch: Launch, twin: Timeline | None) -> None:
        self._plan, self._run, self._launch, self._twin = plan, run, launch, twin
        self.curves: dict[int, Curve] = {}
        #: The seeds whose curves came from the cache.
        self.cached: set[int] = set()
        self._steps = run.last_step
        if run.records.ending is not None and run.records.ending.reason == "job-ended":
            # Far enough to see whether the job ended early.
            self._steps += len(run.lineage.aborted_steps) + 3

    def add(self, pending: list[int], anew: bool = False) -> None:
        while pending:
            # Under xdist, each worker first takes a seed that no other is running.
            for wait, seed in [*((False, seed) for seed in pending), (True, pending[0])]:
                with _claimed(_key(self._plan, self._run, seed), wait) as path:
                    if path is not False:
                        self.curves[seed] = self._curve(seed, path, anew)
                        pending = [each for each in pending if each != seed]
                        break
        seeds = sorted(self.curves)
        which = f"{counted(len(seeds), 'fault-free run')} with seed{'s' * (len(seeds) > 1)} {listed(seeds)}"
        source = f"{which}, {len(self.cached)} from the cache"
        self._run.baseline = Baseline(curves=[self.curves[seed] for seed in seeds], source=source)

    def _curve(self, seed: int, path: Path | None, anew: bool) -> Curve:
        twin = self._twin if seed == self._plan.seed else None
        twin = twin if twin and (twin.ended_by_itself or twin.last_step >= self._steps) else None
        if not (anew or twin) and (entry := _cached(path, self._steps)):
            self.cached.add(seed)
            return entry.curve
        self.cached.discard(seed)
        entry = _entry_of(twin, "twin") if twin else self._measure(seed)
        if path is not None:
            with contextlib.suppress(OSError):
                store.write_json(path, entry)
        return entry.curve

    def _measure(self, seed: int) -> _CachedCurve:
        steps = min(math.ceil(self._steps * _MARGIN), self._steps + 100)
        plan = without_faults(
            self._plan.model_copy(update={"seed": seed}), f"baseline with seed {seed}", steps
        )
        return _entry_of(self._launch(plan, f"seed-{seed}").timeline, f"seed-{seed}")


def _entry_of(run: Timeline, name: str) -> _CachedCurve:
    try:
        return _CachedCurve(_curve_of(run), whole=run.ended_by_itself)
    except _NoBaseline as error:
        raise _NoBaseline(f"the run in baselines/{name} went wrong: {error}") from None


def _curve_of(run: Timeline) -> Curve:
    curve = run.curve()
    if run.gaps:
        raise _NoBaseline(run.gaps[0])
    if unexplained := [crash for crash in run.crashes if crash.aimed is None]:
        raise _NoBaseline(f"a process crashed with no fault: {unexplained[0].cause}")
    if not curve.loss or not all(map(math.isfinite, (*curve.loss.values(), *curve.held_out.values()))):
        raise _NoBaseline("its loss is NaN or infinite" if curve.loss else "it has no loss")
    return curve


def _key(plan: Plan, run: Timeline, seed: int) -> str | None:
    """A digest of everything that shapes the curve, or None if that is not known."""
    if not run.records.fingerprints:
        return None
    if plan.job.command is None:
        inherited = {name: value for name, value in os.environ.items() if _LIBRARIES.fullmatch(name)}
    else:
        inherited = {name: value for name, value in os.environ.items() if not _VOLATILE.fullmatch(name)}
    shape = {
        "job": plan.job.model_dump(
            exclude={"steps", "duration", "timeouts", "min_replicas", "digest_every", *_OF_THE_ORCHESTRATOR}
        ),
        "folder": plan.folder if plan.job.command else None,
        "seed": seed,
        "place": [plan.profile.backend, plan.profile.device, platform.machine(), plan.variables],
        "versions": run.records.hosts[-1].versions,
        "inputs": sorted(set(run.records.fingerprints.values())),
        "env": inherited,
    }
    summary = hashlib.sha256(json.dumps(shape, sort_keys=True, default=str).encode())
    for source in host_side_files().values():
        summary.update(source)
    # No rank opens a wrapper script.
    for word in plan.job.command or ():
        with contextlib.suppress(OSError, ValueError):
            if (path := Path(plan.folder, word)).is_file() and path.stat().st_size < 1 << 20:
                summary.update(path.read_bytes())
    return summary.hexdigest()


def cache_folder() -> Path:
    return Path(os.environ.get("TRAINQUAKE_CACHE") or platformdirs.user_cache_dir("trainquake"))


@contextlib.contextmanager
def _claimed(key: str | None, wait: bool) -> Iterator[Path | Literal[False] | None]:
    """The entry's path, under its lock. False if another process has it; None if nothing can be cached."""
    path = cache_folder() / "baselines" / f"{key}.json"
    with contextlib.ExitStack() as stack:
        claim: Path | Literal[False] | None = None
        try:
            if key is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                lock = filelock.FileLock(path.with_suffix(".lock"))
                stack.enter_context(lock.acquire(blocking=wait))
                claim = path
        except filelock.Timeout:
            claim = False
        except OSError:
            pass
        yield claim


def _cached(path: Path | None, steps: int) -> _CachedCurve | None:
    try:
        entry = msgspec.json.decode(path.read_bytes(), type=_CachedCurve) if path else None
    except (OSError, ValueError):
        return None
    return entry if entry and (entry.whole or max(entry.curve.loss, default=0) >= steps) else None
