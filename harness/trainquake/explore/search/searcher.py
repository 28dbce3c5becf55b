"""Runs plans until the budget is spent, and shrinks each new failure as it comes."""

from __future__ import annotations

import contextlib
import itertools
import random
import shutil
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from trainquake.backends import backend_named
from trainquake.controller.orchestrators import monarch
from trainquake.errors import BadInput
from trainquake.explore.search import findings
from trainquake.explore.search.coverage import Coverage
from trainquake.explore.search.findings import SearchFinding
from trainquake.explore.search.shrinking import Faults, shrink
from trainquake.explore.search.space import Episode, Space
from trainquake.history import store
from trainquake.history.checkpoints import saves_of
from trainquake.judge.symptom import Symptom, first_symptom
from trainquake.runs.run import Run
from trainquake.runs.running import carry_out, prepare
from trainquake.scenario.faults import Fault
from trainquake.scenario.models import Profile, Scenario
from trainquake.scenario.plan import Plan
from trainquake.stacks import STACKS, stack_of
from trainquake.words import counted, seconds

#: Episodes in one job, besides a last one that never ends. A job that is slow to start gets more.
EPISODES = 4
#: One finding is shrunk for at most this share of the budget.
SHRINKING_SHARE = 0.2
#: The first fault waits for this step, so that there is progress to lose.
FIRST_STEP = 4
#: How often the smallest plan is run, to see how well it repeats.
REPEATS = 3


class _OutOfTime(Exception):
    pass


class Searcher:
    def __init__(
        self, scenario: Scenario, profile: Profile, say: Callable[[str], None], flags: list[str]
    ) -> None:
        self.findings: dict[str, SearchFinding] = {}
        self.verdicts: Counter[str] = Counter()
        self._scenario = _for_searching(scenario, profile)
        self._profile = profile
        self._say = say
        self._flags = flags
        self._numbers = itertools.count(1)
        self._first_step = FIRST_STEP
        self._began = self._deadline = time.monotonic()
        self._plain = self._plan(())
        self.space = Space(self._plain.job, self._can_run)
        self.coverage = Coverage(self.space.cells)
        self._endless = [cell for cell in self.space.cells if cell.overlap == "forever"]

    def search(
        self,
        folder: Path,
        budget: float,
        seed: int,
        guided: bool = True,
        enough: Callable[[SearchFinding], bool] = lambda _: False,
    ) -> str:
        """Returns why nothing could be searched, if the job does not pass even without faults."""
        self._began, self._deadline = time.monotonic(), time.monotonic() + budget
        self._folder, dice = folder, random.Random(seed)
        run, symptom = self._run(())
        if run.verdict != "pass":
            if symptom is not None:
                self._write(self._note(symptom, run, ()))
            return f"without any fault, {run.summary}"
        if stack_of(self._plain).needs_checkpoints:
            saves = [each.step for each in saves_of(run.timeline.records) if 0 < each.step < run.steps]
            if not saves:
                return "the job saved no checkpoint before its last step"
            self._first_step = min(saves) + 1
        self._shrinking_time = SHRINKING_SHARE * budget
        # Only one fault of a run can be one that never ends. Where a start is cheap, those get runs of their
        # own, until each has been tried twice.
        start_up = round(run.goodput.lost["start-up"] / 3) if self._is_cold(run) else 0
        with contextlib.suppress(_OutOfTime):
            for count in itertools.cycle((EPISODES + start_up, start_up, start_up)):
                if count == 0 and self.coverage.has_tried(self._endless, times=2):
                    continue
                finding = self._try(self._episodes(dice, count if guided else EPISODES, guided))
                if finding and enough(finding):
                    break
        return ""

    def write_summary(self) -> None:
        found = [
            {
                "name": each.name,
                "check": each.symptom.check,
                "cause": each.symptom.cause,
                "faults": len(each.faults),
                "reproduced": sum(each.repeats),
                "runs": len(each.repeats),
                "seen": each.seen,
                "found_after": each.found_after,
                "shrunk_after": each.shrunk_after,
            }
            for each in self.findings.values()
        ]
        summary = {"format": 1, "runs": self.verdicts, "coverage": self.coverage.figures(), "findings": found}
        store.write_json(self._folder / "search.json", summary)

    def _episodes(self, dice: random.Random, count: int, guided: bool) -> list[Episode]:
        cells = [self.space.cells_for(last=False)] * min(count, 30)
        cells.append(self._endless if guided and self._endless else self.space.cells)
        chosen = [self.coverage.newest(each, dice) if guided else dice.choice(each) for each in cells]
        return [self.space.episode(cell, dice.choice, self._first_step) for cell in chosen]

    def _try(self, episodes: list[Episode]) -> SearchFinding | None:
        """A finding, if it is a new one."""
        faults = tuple(fault for episode in episodes for fault in episode.faults)
        self._check_time()
        run, symptom = self._run(faults)
        timeline = run.timeline
        landed = {
            timeline.plan.occurrences[each.injection.fired.occurrence].entry: each.injection.start
            for each in timeline.recoveries
        }
        reached, entry = [], 0
        for episode in episodes:
            in_time = [
                landed[n] <= (symptom.t if symptom else timeline.end)
                for n in range(entry, entry + len(episode.faults))
                if n in landed
            ]
            entry += len(episode.faults)
            if len(in_time) == len(episode.faults) and all(in_time):
                self.coverage.landed.add(episode.cell)
            if any(in_time):
                reached.append(episode)
            elif symptom is not None:
                self.coverage.forget(episode.cell)
        outcome = "survived" if self._last_verdict == "survived" else run.summary
        self._say(f"{self._clock}  {counted(len(landed), 'fault')}: {symptom.name if symptom else outcome}")
        if symptom is None:
            return None
        for episode in reached[-1:]:
            self.coverage.avoid(episode.cell)
        if symptom.name in self.findings:
            self.findings[symptom.name].seen += 1
            return None
        finding = self._note(symptom, run, faults)
        deadline, self._deadline = (
            self._deadline,
            min(self._deadline, time.monotonic() + self._shrinking_time),
        )
        try:
            with contextlib.suppress(_OutOfTime):
                self._shrink(finding, [episode.faults for episode in reached] or [faults])
        finally:
            self._deadline = deadline
            self._write(finding)
        return finding

    def _shrink(self, finding: SearchFinding, episodes: list[Faults]) -> None:
        def shows_it(faults: Faults) -> bool:
            self._check_time()
            run, symptom = self._run(faults)
            same = symptom is not None and symptom.name == finding.symptom.name
            if same and faults != finding.faults:
                finding.faults, finding.repeats = faults, []
                finding.result, finding.plan = run.result, run.timeline.plan
            if faults == finding.faults:
                finding.repeats.append(same)
            return same

        def fails(faults: Faults) -> bool:
            # A failure that does not always repeat gets more chances, or a smaller plan would be dropped by
            # luck.
            tries = 1 if all(finding.repeats) else REPEATS
            return self.space.is_survivable(faults) and any(shows_it(faults) for _ in range(tries))

        best = shrink(episodes, fails, self._plain.job)
        if best != finding.faults:
            fails(best)
        while len(finding.repeats) < REPEATS:
            shows_it(finding.faults)
        if not all(finding.repeats) and len(finding.faults) > 1:
            shrink([(fault,) for fault in finding.faults], fails, self._plain.job)
            while len(finding.repeats) < REPEATS:
                shows_it(finding.faults)
        finding.shrunk_after = time.monotonic() - self._began
        self._say(
            f"{self._clock}  shrunk to"
            f" {', '.join(fault.label() for fault in finding.faults)}; {finding.rate} runs show it"
        )

    def _note(self, symptom: Symptom, run: Run, faults: Faults) -> SearchFinding:
        elapsed = time.monotonic() - self._began
        finding = self.findings[symptom.name] = SearchFinding(
            symptom, faults, run.result, run.timeline.plan, elapsed
        )
        return finding

    def _write(self, finding: SearchFinding) -> None:
        findings.write(finding, self._folder / "findings", self._profile, self._flags)

    def _run(self, faults: Faults) -> tuple[Run, Symptom | None]:
        folder = self._folder / "runs" / f"{next(self._numbers):04}"
        folder.mkdir(parents=True)
        run = carry_out(self._plan(faults), folder, is_a_try=True)
        symptom = first_symptom(run.timeline, run.result)
        # A second fault that had no chance to land makes a run inconclusive, and is no matter here.
        unjudged = {each.name for each in run.result.checks if each.verdict == "inconclusive"}
        unclear = symptom is None and bool(run.timeline.gaps or unjudged - {"faults-landed"})
        self._last_verdict = "failed" if symptom else "inconclusive" if unclear else "survived"
        self.verdicts[self._last_verdict] += 1
        if not (symptom or unclear) and faults:
            shutil.rmtree(folder)
        return run, symptom

    def _plan(self, faults: Faults) -> Plan:
        scenario = self._scenario.model_copy(update={"faults": list(faults)})
        return prepare(scenario, self._profile, seed=None, time_scale=1, repeat="", preflight=not faults)

    def _can_run(self, fault: Fault) -> bool:
        plan = self._plain.model_copy(update={"faults": [fault]})
        try:
            backend_named(plan.profile.backend).validate(plan)
            monarch.validate(plan)
        except BadInput:
            return False
        return True

    @staticmethod
    def _is_cold(run: Run) -> bool:
        return not any(each.warm for each in run.timeline.records.current(0).spawned)

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise _OutOfTime

    @property
    def _clock(self) -> str:
        return f"{seconds(round(time.monotonic() - self._began)):>11}"


def _for_searching(scenario: Scenario, profile: Profile) -> Scenario:
    """As short as its faults allow. Baselines would take most of the budget, so the loss is not compared."""
    data = scenario.given()
    job = data.get("job", {})
    # A job that needs checkpoints keeps its length, to have the time to save.
    if not STACKS[job.get("stack", profile.job.stack)].needs_checkpoints:
        job = {key: value for key, value in job.items() if key != "duration"} | {"steps": FIRST_STEP + 1}
    expect = data.get("expect", {})
    expect = expect | {"skip": [*{*scenario.expect.over(profile.expect).skip, "loss-parity"}]}
    data |= {"faults": [], "schedule": {}, "job": job, "expect": expect}
    return Scenario(**data)
