"""How the controller sets up the probes of a run. It reaches each process as JSON, in one variable."""

from __future__ import annotations

import dataclasses
import json
import os
from dataclasses import dataclass, field

VARIABLE = "TRAINQUAKE_PROBE"


@dataclass
class Plant:
    """Makes variables of one rank wrong on purpose, just after it has committed a step."""

    replica: int
    rank: int
    step: int
    #: What to add to each, by its name. None halves a tensor, inverts a flag, or resets anything else.
    changes: dict[str, float | None]
    #: These get a NaN, which shows where their values go even if the job does not repeat its bits.
    poisons: list[str] = field(default_factory=list)


@dataclass
class Experiment:
    """What the probe does to the job in a reference run. By default it does nothing."""

    #: Whether each draw of random numbers in training gives the same numbers.
    pins_noise: bool = False
    #: The lines that draw in training, as "file:line". These are pinned before the first step too.
    noise_lines: list[str] = field(default_factory=list)
    #: Those that make a choice in each step. Once that step is committed, they get other numbers in each.
    choice_lines: list[str] = field(default_factory=list)
    choices_vary_after: int = 0
    #: The steps after which each rank reports what it holds, and sends a copy of that.
    dumps: list[int] = field(default_factory=list)
    #: The names of what a restarted rank gets back from such a copy, and that copy's step for each start.
    repairs: list[str] = field(default_factory=list)
    repaired_starts: dict[str, int] = field(default_factory=dict)
    plants: list[Plant] = field(default_factory=list)
    #: Counters that meet their far thresholds every so often, from that step on. Negative if one counts down.
    threshold_periods: dict[str, int] = field(default_factory=dict)
    counted_from: int = 0
    #: For some of those, the number up to which a threshold is left as it is.
    thresholds_beyond: dict[str, int] = field(default_factory=dict)


@dataclass
class ProbeSettings:
    #: The module that hooks the probe up to the job's stack.
    adapter: str = ""
    #: What `{run_dir}` stands for.
    run_dir: str = ""
    #: The plan's seed, from which each process gets its entropy.
    seed: int = 0
    #: Whether the job restarts its ranks by itself, so that an attempt may have several starts.
    restarts_itself: bool = False
    #: The steps between two digests. With 0 the probe chooses by their cost.
    digest_every: int = 1
    #: From this step on, if there is one, every step has its digest.
    last_step: int | None = None
    #: Whether the trainer may keep state in variables of its own, which the probe has to search for.
    reads_variables: bool = False
    is_replayed: bool = False
    #: Whether the job is resumed on another number of ranks.
    changes_ranks: bool = False
    #: Whether a host may be lost, and its unread events with it.
    loses_hosts: bool = False
    #: Whether a job that saves a checkpoint outside `run_dir` is refused.
    is_confined: bool = False
    experiment: Experiment = field(default_factory=Experiment)

    def as_variable(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(dataclasses.asdict(self))}

    def load(self) -> None:
        """Take the values that this process was given."""
        given = json.loads(os.environ.get(VARIABLE, "{}"))
        experiment = given.pop("experiment", {})
        plants = [Plant(**plant) for plant in experiment.pop("plants", ())]
        vars(self).update(vars(ProbeSettings(**given, experiment=Experiment(**experiment, plants=plants))))


#: Of this process. A child of a warm parent loads them again, so read each when it is needed.
SETTINGS = ProbeSettings()


def dump_name(replica: int, rank: int, step: int) -> str:
    """Of the file in an agent's folder that has that rank's copy of its state."""
    return f"dump.{replica}.{rank}.{step}"
