"""What a run's reference runs have shown, as `references.json` stores it."""

from __future__ import annotations

from typing import Literal

import msgspec

from trainquake.history.events import FORMAT, LearningRates, State


class StepDigests(msgspec.Struct, omit_defaults=True):
    """What went into one rank's step, and what came of it."""

    learning_rates: LearningRates = ()
    loss: float | None = None
    #: The ids of its samples in each view. "samples" are recorded ids, and "batches" are whole inputs.
    views: dict[str, tuple[int, ...]] = {}
    #: None if its digest was sampled out.
    state: State | None = None
    #: The digest of each other part of its state, by that part's name.
    parts: dict[str, str] = {}


class SaveDigests(msgspec.Struct):
    """As in the event `Saved`."""

    file: str
    tensors: dict[str, str]
    numbers: dict[str, str]


class Outcome(msgspec.Struct, kw_only=True):
    """The samples that a job trained on, its updates, and what it saved and left."""

    #: Of the surviving lineage, by step and by rank.
    steps: dict[int, dict[str, StepDigests]] = {}
    #: By step, and then by the rank and the file's name.
    saves: dict[int, dict[str, SaveDigests]] = {}
    #: By rank, what stands in for a last digest that was sampled out.
    at_exit: dict[str, State] = {}
    #: Under `{run_dir}`, if the job ended by itself and no fault has damaged them.
    files: dict[str, str] | None = None
    ended_by_itself: bool = False
    #: The steps that the surviving lineage was resumed from, or made wrong at by an experiment.
    disturbed_after: list[int] = []
    #: Up to this step every replica took part in each, in one order, and none was aborted.
    regular_until: int = 0
    #: Whether DDP spans more than two ranks, so that the order of a sum shows in its bits.
    sums_in_any_order: bool = False
    #: Why it cannot be relied on.
    problem: str = ""

    @property
    def last_step(self) -> int:
        return max(self.steps, default=0)


class Repair(msgspec.Struct, kw_only=True):
    #: What the resumed job held otherwise than the twin, the likeliest cause first.
    suspects: list[str] = []
    #: With these put back, the outcome was the twin's. Empty if no repair achieved that.
    restored: list[str] = []
    #: Why none was tried.
    problem: str = ""


#: What came of making some state wrong on purpose, in a run with no fault.
Effect = Literal["none", "data", "noise", "outcome", "unknown"]


class References(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    #: The same job with the same seed and no fault; and that again, to show what repeats.
    twin: Outcome | None = None
    second_twin: Outcome | None = None
    #: The twin and the run itself, made again with their noise pinned.
    pinned_twin: Outcome | None = None
    pinned_run: Outcome | None = None
    repair: Repair | None = None
    #: By the name of a variable or a part.
    effects: dict[str, Effect] = {}
    #: For each lost counter that had not acted yet, whether it does once it meets its thresholds.
    acts_later: dict[str, bool] = {}
    #: For each scheduler that began again and gave the twin's rates, whether the job has made up for that.
    is_rebuilt: dict[str, bool] = {}
    problem: str = ""
