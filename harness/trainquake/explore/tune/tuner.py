"""Searches for the timeouts, and then confirms them on new runs."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from pathlib import Path

from trainquake.errors import BadInput
from trainquake.explore.tune.result import AFTER, DEFAULTS, OWN, Tuning, described
from trainquake.explore.tune.trials import Settings, Trial, Trials
from trainquake.runs.run import Run
from trainquake.scenario.models import Profile, Scenario
from trainquake.scenario.timeouts import TORCHFTS
from trainquake.words import seconds

#: Each value that is tried is this much above the one before, and the first above the margin.
_STEP = 1.25
#: torchft sends a heartbeat this often, so a straggler is silent for that much longer.
_BEAT = 0.1
#: Pairs of runs, of the scenario and of the stragglers, that have to confirm the result.
CONFIRMATIONS = 2


class _Stop(Exception):
    pass


class Tuner:
    def __init__(
        self, scenario: Scenario, profile: Profile, margin: float, say: Callable[[str], None]
    ) -> None:
        self._trials, self._margin, self._say = Trials(scenario, profile, margin), margin, say
        plan = self._trials.plan
        job = plan.job
        if job.restart_policy.restarts_whole_job or job.replicas < 2:
            raise BadInput(
                "has no replicas that go on without each other, so it has no timeouts to tune", "job"
            )
        if not plan.faults:
            raise BadInput("is empty; give the faults whose stall is to be shortened", "faults")
        if job.is_launcher and not (job.takes("heartbeat_timeout_ms") and job.takes("join_timeout_ms")):
            fix = "pass {heartbeat_timeout_ms} and {join_timeout_ms} to it"
            raise BadInput(f"starts its own lighthouse; {fix}", "job.command")
        if margin >= TORCHFTS["join"] / _STEP**2:
            raise BadInput("leaves nothing to tune below torchft's defaults", "--margin")
        names = [
            "heartbeat",
            *["collective"] * (job.command is None or job.takes("collective_timeout")),
            "join",
        ]
        self._defaults = {name: TORCHFTS[name] for name in names}
        given = scenario.job.timeouts.model_fields_set | profile.job.timeouts.model_fields_set
        self._own = {name: plan.timeout(name) for name in names} if given & set(names) else {}
        #: The command's own, where it takes none from us.
        self._collective = 0.0
        self._seeds = itertools.count(plan.seed)
        self.result = Tuning(name=plan.name, margin=margin)
        #: The run that shows why there is no result.
        self.failed: Run | None = None

    def tune(self, out: Path, budget: float) -> None:
        self._out, self._began, self._budget = out / "runs", time.monotonic(), budget
        try:
            settings = self._confirmed(self._search())
            for purpose, timeouts in ((DEFAULTS, self._defaults), (OWN, self._own)):
                for each in self.result.of(AFTER) if timeouts else ():
                    self._run(purpose, timeouts, False, each.seed)
            self.result.verdict, self.result.timeouts = "pass", settings
        except _Stop as stop:
            self.result.summary = str(stop)

    def _search(self) -> Settings:
        if not self._collective and "collective" not in self._defaults:
            # Only a run shows it, and the join timeout has to stay above it.
            self._require(self._run("search", self._loosest(), False))
        tightest = self._settings(dict.fromkeys(self._defaults, 0))
        if self._holds(tightest):
            return tightest
        if "collective" in self._defaults:
            self._require(self._run("search", self._loosest(), False))
        self._require(self._run("search", self._loosest(), True))
        rungs = {name: self._top(name) for name in self._defaults}
        for name in rungs:
            low = -1
            while rungs[name] - low > 1 and self._has_time_to_search():
                # The margin itself decides most of them, so the lowest comes first.
                middle = (low + rungs[name]) // 2 if low >= 0 else 0
                if self._holds(self._settings(rungs | {name: middle})):
                    rungs[name] = middle
                else:
                    low = middle
            self.result.is_tightest &= rungs[name] - low <= 1
        return self._settings(rungs)

    def _confirmed(self, settings: Settings) -> Settings:
        """Those, or else the first looser ones that hold in runs which had no part in choosing them."""
        while True:
            kinds = [True, False] * CONFIRMATIONS
            if not any(self._run(AFTER, settings, kind)[0].problem for kind in kinds):
                return settings
            for each in self.result.trials:
                each.purpose = "search"
            settings = {name: _rounded(value * _STEP) for name, value in settings.items()}
            if settings["heartbeat"] > _STEP * self._loosest()["heartbeat"]:
                self._require(self._run("search", self._loosest(), False))
                raise _Stop(
                    "no timeouts held in every run, so something else makes this job fail now and then"
                )

    def _loosest(self) -> Settings:
        return self._settings({name: self._top(name) for name in self._defaults})

    def _top(self, name: str) -> int:
        return max(2, math.ceil(math.log(TORCHFTS[name] / self._margin, _STEP)) - 1)

    def _settings(self, rungs: dict[str, int]) -> Settings:
        found = {name: _rounded((self._margin + _BEAT) * _STEP ** (rung + 1)) for name, rung in rungs.items()}
        # A survivor that is still waiting in a collective must not be dropped: see the defect stale-quorum.
        collective = found.get("collective", self._collective)
        return found | {"join": max(found["join"], _rounded(collective + max(0.5, collective / 10)))}

    def _holds(self, settings: Settings) -> bool:
        return not any(self._run("search", settings, kind)[0].problem for kind in (True, False))

    def _has_time_to_search(self) -> bool:
        spent = time.monotonic() - self._began
        return spent + (2 + 4 * CONFIRMATIONS) * spent / len(self.result.trials) < self._budget

    def _require(self, made: tuple[Trial, Run]) -> None:
        trial, run = made
        if trial.problem:
            self.failed = run
            self.result.verdict = "inconclusive" if trial.verdict == "inconclusive" else "fail"
            raise _Stop(f"even with {described(trial.timeouts)}: {trial.problem}")

    def _run(
        self, purpose: str, settings: Settings, has_stragglers: bool, seed: int | None = None
    ) -> tuple[Trial, Run]:
        if time.monotonic() - self._began > self._budget:
            raise _Stop(
                f"the budget of {seconds(self._budget)} ran out, with no result; give a longer --budget"
            )
        seed = next(self._seeds) if seed is None else seed
        trial, run = self._trials.run(purpose, settings, has_stragglers, seed, self._out)
        self.result.trials.append(trial)
        if "collective" not in settings:
            timeouts = (rank.joined.collective_timeout or 0.0 for rank in run.timeline.records.ranks)
            self._collective = self.result.own_collective = max([self._collective, *timeouts])
        what = "stragglers" if has_stragglers else "scenario"
        outcome = trial.problem or f"held; stall {seconds(trial.stall)}"
        self._say(f"{purpose:<9}{what:<11}{described(settings)}: {outcome}")
        return trial, run


def _rounded(value: float) -> float:
    """Up to 50 ms."""
    return math.ceil(round(value * 20, 6)) / 20
