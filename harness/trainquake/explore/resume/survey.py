"""What a job's run without faults shows of how it trains and saves."""

from __future__ import annotations

import itertools
from collections import defaultdict

from trainquake.history.checkpoints import name_pattern, saves_of
from trainquake.history.events import FileOperation
from trainquake.history.outcomes import views_of
from trainquake.history.timeline import Timeline
from trainquake.judge.data.lenses import lenses_of
from trainquake.words import counted, few, listed

#: Saves whose every file operation is tried, and checkpoints that are resumed from.
_MOST_SAVES, _MOST_CHECKPOINTS = 6, 8
#: One run records this many operations of each save. Each costs a look at the whole folder.
_BATCH = 30
_NEW_NAME = ("create", "rename")


class Survey:
    def __init__(self, run: Timeline) -> None:
        records = run.records
        # A job may make a few more steps before it is stopped.
        self.last_step = min(run.last_step, run.plan.job.steps or run.last_step)
        self.world = max(rank.joined.world for rank in records.ranks)
        self.ends_by_itself = records.ending is not None and records.ending.reason == "job-ended"
        seen = (
            {each.step for each in saves_of(records)} if any(rank.saves for rank in records.ranks) else None
        )
        #: By the step of each save, and then by rank.
        self.operations: dict[int, dict[int, list[FileOperation]]] = defaultdict(lambda: defaultdict(list))
        for each in filter(is_of_a_save, records.file_operations):
            if (seen is None or each.step in seen) and each.step <= self.last_step:
                self.operations[each.step][each.global_rank].append(each)
        self.saves = sorted(
            step for step in self.operations if any(each.kind in _NEW_NAME for each in self.all_of(step))
        )
        #: Those that leave the job something to do.
        self.checkpoints = [step for step in self.saves if step < self.last_step]
        self.writers = sorted({rank for step in self.saves for rank in self.operations[step]})
        self.epoch = _epoch(run)
        self.has_a_bucket = any(each.request for step in self.saves for each in self.all_of(step))
        #: The signals that some rank has a handler for.
        self.handles = sorted(records.handles)
        self._left = (
            {name_pattern(path) for path in records.files_left.files} if records.files_left else set()
        )
        #: Whether it loads a file once it has trained, as for a final test of its best model.
        self.loads_later = any(each.t > run.surviving[0].t for each in records.disk_reads)
        times = [0.0, *(commit.t for commit in run.surviving), run.end]
        #: The longest that it went without a step, its start included.
        self.longest_pause = max(end - start for start, end in itertools.pairwise(times))

    def all_of(self, step: int) -> list[FileOperation]:
        return sorted(
            (each for own in self.operations[step].values() for each in own), key=lambda each: each.t
        )

    @property
    def usual_save(self) -> int:
        """The second, if there is one: it has an older checkpoint to fall back on, or to overwrite."""
        return self.checkpoints[:2][-1]

    @property
    def leaves_a_checkpoint(self) -> bool:
        """Whether it has finished, and has not deleted its checkpoints."""
        made = (each.to or each.path for each in self.all_of(self.usual_save) if each.kind in _NEW_NAME)
        return self.ends_by_itself and any(name_pattern(path) in self._left for path in made)

    def after(self, save: int) -> int:
        """A step about halfway from that save to the next."""
        following = next((step for step in self.saves if step > save), self.last_step)
        return save + max(1, (following - save) // 2)

    def far_beyond(self, step: int) -> int | None:
        """Where to stop a try whose last fault is at that step. None lets it run its length.

        A job that had to be stopped takes a fixed share of the budget each time that it runs its length.
        """
        later = [save for save in self.saves if save > step]
        if self.ends_by_itself or len(later) < 2:
            return None
        return max(later[1] + 1, step + 2 * self.epoch, self.last_step // 5)

    def kinds_of_save(self) -> tuple[list[int], list[int]]:
        """The first two saves and each that differs from all before it: those to try, and the rest."""
        first_of_its_kind: dict[object, int] = {}
        names: set[str] = set()
        for step in self.saves:
            # Not by names, some of which are random; but by whether an earlier save had that name.
            operations = self.all_of(step)
            files = sum(each.kind in _NEW_NAME for each in operations)
            shape = frozenset((each.kind, each.line, (each.to or each.path) in names) for each in operations)
            first_of_its_kind.setdefault((files, shape), step)
            names.update(each.to or each.path for each in operations if each.kind in _NEW_NAME)
        found = sorted({*self.saves[:2], *first_of_its_kind.values()})
        return found[:_MOST_SAVES], found[_MOST_SAVES:]

    def batches(self, saves: list[int], rank: int) -> list[list[FileOperation]]:
        """That rank's operations in those saves, as many at a time as one run records."""
        found: list[list[FileOperation]] = [[]]
        for step in saves:
            for index, operation in enumerate(_unlike_first(self.operations[step][rank])):
                if index // _BATCH == len(found):
                    found.append([])
                found[index // _BATCH].append(operation)
        return found

    def checkpoints_to_resume(self) -> dict[int, int]:
        """Those at the first epochs' ends, and others spread evenly, each with the save that follows it."""
        pairs = dict(itertools.pairwise(self.saves))
        at_an_end = [step for step in pairs if self.epoch and step % self.epoch == 0][:2]
        spread = list(pairs)[:: -(-len(pairs) // _MOST_CHECKPOINTS) or 1]
        return {step: pairs[step] for step in sorted({*at_an_end, *spread})}

    def sentences(self) -> list[str]:
        length = counted(self.last_step, "step") + " before it was stopped" * (not self.ends_by_itself)
        epochs = f", and an epoch has {self.epoch}" if self.epoch else ""
        shown = (
            listed(self.saves) if len(self.saves) < 7 else f"{', '.join(map(str, self.saves[:3]))} and so on"
        )
        operations = self.all_of(self.usual_save)
        noun = "operation" if self.has_a_bucket else "file operation"
        files = few(sorted({each.to or each.path for each in operations if each.kind in _NEW_NAME}))
        return [
            f"The job has {counted(self.world, 'rank')}. It made {length}{epochs}.",
            f"It saves after step {shown}. At step {self.usual_save} that takes"
            f" {counted(len(operations), noun)}, and creates {files}.",
        ]


def _unlike_first(operations: list[FileOperation]) -> list[FileOperation]:
    """The first that each line makes of each kind, then the last, then the second, and so on."""
    alike: dict[tuple[str, str], list[FileOperation]] = defaultdict(list)
    for operation in operations:
        alike[operation.request or operation.kind, operation.line].append(operation)
    turns = itertools.zip_longest(*([own[0], *own[1:][-1:], *own[1:-1]] for own in alike.values()))
    return [operation for turn in turns for operation in turn if operation]


def is_of_a_save(operation: FileOperation) -> bool:
    return operation.step > 0 and not operation.error and operation.kind not in ("open", "read", "corrupt")


def describe(operation: FileOperation) -> str:
    if operation.kind == "finish writing":
        return f"halfway through a write of {operation.path}"
    return f"{operation.request or operation.kind} {operation.path}".strip() + f" to {operation.to}" * bool(
        operation.to
    )


def _epoch(run: Timeline) -> int:
    """The steps before many samples of a batch have been seen already. 0 if that is never, or at once."""
    for lens in (lens for lens in lenses_of(run) if lens.unit == "samples"):
        seen: set[object] = set()
        for commit in run.surviving:
            rows = {row for each in commit.rounds for row in lens.ids(views_of(each), each.rank.label)}
            if rows and 4 * len(rows & seen) > len(rows):
                if commit.step > 3:
                    return commit.step - 1
                break
            seen |= rows
    return 0
