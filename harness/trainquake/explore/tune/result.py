"""What `trainquake tune` found, as its `result.json` stores it, and as text."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import msgspec

from trainquake.explore.tune.trials import Settings, Trial
from trainquake.history.events import FORMAT
from trainquake.judge.verdict import RunVerdict
from trainquake.words import counted, listed, seconds

#: The purposes of the runs that are compared.
DEFAULTS, OWN, AFTER = "defaults", "current", "confirm"
_ROWS = {DEFAULTS: "torchft's defaults", OWN: "the scenario's own", AFTER: "tuned"}


class Tuning(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    name: str
    verdict: RunVerdict = "inconclusive"
    summary: str = ""
    margin: float
    #: Empty unless they were confirmed.
    timeouts: Settings = {}
    #: False if the budget cut the search short.
    is_tightest: bool = True
    #: That of a command's process group, if it could not be tuned.
    own_collective: float = 0.0
    trials: list[Trial] = []

    def of(self, purpose: str) -> list[Trial]:
        """The runs of the scenario."""
        return [each for each in self.trials if each.purpose == purpose and not each.has_stragglers]

    def stall(self, purpose: str) -> float:
        return statistics.fmean(each.stall for each in self.of(purpose))


def described(settings: Settings) -> str:
    return ", ".join(f"{name} {seconds(value)}" for name, value in settings.items())


def table(result: Tuning) -> list[list[str]]:
    rows = [["", *result.timeouts, "survivors' stall", "goodput"]]
    for purpose, name in _ROWS.items():
        if trials := result.of(purpose):
            goodput = statistics.fmean(each.goodput for each in trials)
            rows.append(
                [
                    name,
                    *map(seconds, trials[0].timeouts.values()),
                    seconds(result.stall(purpose)),
                    f"{goodput:.1%}",
                ]
            )
    return rows


def summary(result: Tuning) -> str:
    runs = counted(sum(each.purpose == AFTER for each in result.trials), "new run")
    return (
        f"the survivors stall for {seconds(result.stall(AFTER))}, against {seconds(result.stall(DEFAULTS))}"
        f" with torchft's defaults; confirmed in {runs}, with stragglers of {seconds(result.margin)}"
    )


def settings_to_paste(result: Tuning) -> Iterator[str]:
    timeouts = result.timeouts
    yield "For your scenario and profile:"
    yield "  [job.timeouts]"
    yield from (f'  {name} = "{value * 1000:.0f}ms"' for name, value in timeouts.items())
    yield "For your real job:"
    flags = (f"--{name}_timeout_ms {timeouts[name] * 1000:.0f}" for name in ("heartbeat", "join"))
    yield f"  torchft_lighthouse {' '.join(flags)} ..."
    if "collective" in timeouts:
        yield f"  timeout=timedelta(seconds={timeouts['collective']:g})  # for torchft's process group"
    elif result.own_collective:
        yield (
            f"The join timeout is kept above your process group's, which is {seconds(result.own_collective)}."
            " To tune both, pass {collective_timeout} to your command."
        )
    for trial in result.of(OWN)[:1]:
        if looser := [name for name, value in timeouts.items() if value > trial.timeouts[name]]:
            yield f"The scenario's own {listed(looser)} left less than 25% to spare over the margin."
    if not result.is_tightest:
        yield "The budget cut the search short, so tighter ones may hold."
    for trial in [each for each in result.trials if each.purpose in (DEFAULTS, OWN) and each.problem][:1]:
        yield f"With {_ROWS[trial.purpose]}, {trial.problem}."
