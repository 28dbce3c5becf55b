"""Each start from a checkpoint, with the saves and the steps that came before it."""

from __future__ import annotations

from dataclasses import dataclass

from trainquake.history.events import Resumed, Saved
from trainquake.history.model import Commit, Rank, Round
from trainquake.history.timeline import Timeline


@dataclass
class Resume:
    rank: Rank
    event: Resumed
    #: Every save at that step, with its writer.
    saves: list[tuple[Rank, Saved]]
    #: By step, the commits of the job as it was before, from the checkpoint's own on.
    before: dict[int, Commit]

    @property
    def ranks_before(self) -> list[Rank]:
        """Those that made the checkpoint's step."""
        commit = self.before.get(self.event.step)
        return [round_.rank for round_ in commit.rounds] if commit else []

    @property
    def is_resharded(self) -> bool:
        """Whether the job had another number of ranks when it saved."""
        return any(other.joined.world != self.rank.joined.world for other in self.ranks_before)

    def earlier(self, step: int) -> list[Round]:
        """That step's rounds of this rank number, its own replica's first."""
        rounds = self.before[step].rounds if step in self.before else []
        alike = (each for each in rounds if each.rank.joined.rank == self.rank.joined.rank and each.digest)
        return sorted(alike, key=lambda each: each.rank.replica != self.rank.replica)

    def own(self, step: int) -> Round | None:
        return next((each for each in self.earlier(step) if each.rank.replica == self.rank.replica), None)

    def redone(self, step: int) -> Round | None:
        return next((each for each in self.rank.rounds if each.committed and each.step == step), None)


def resumes(run: Timeline) -> list[Resume]:
    found = []
    for rank in run.records.ranks:
        event = rank.resumed
        # A load that a heal follows is no resume.
        if event is None or not rank.rounds or rank.rounds[0].started.peer or event.t > run.end:
            continue
        saves = [
            (writer, save)
            for writer in run.records.ranks
            for save in writer.saves
            if save.step == event.step and save.t < rank.joined.t
        ]
        earlier = [each for each in run.lineage.commits if each.t < rank.joined.t]
        found.append(Resume(rank, event, saves, _from_step(earlier, event.step)))
    return found


def _from_step(commits: list[Commit], step: int) -> dict[int, Commit]:
    """The last commit of that step, and the first try of each that grew from it."""
    chain = {each.step: each for each in commits if each.step == step}
    for commit in commits:
        if commit.step not in chain and chain.get(commit.step - 1) in commit.parents:
            chain[commit.step] = commit
    return chain


@dataclass
class JobRestart:
    """The whole job has started again, with no rank left that held its state."""

    step: int
    ranks: list[Rank]

    @property
    def t(self) -> float:
        return min(rank.joined.t for rank in self.ranks)


def restarts(run: Timeline) -> list[JobRestart]:
    commits, found = run.lineage.commits, dict[object, JobRestart]()
    first_start = commits[0].rounds[0].rank.start if commits else ""
    for rank in run.records.ranks:
        event = rank.resumed or rank.began
        # A rank of the first start may join after its siblings have trained.
        if event and rank.start not in ("", first_start) and commits[0].t < rank.joined.t <= run.end:
            found.setdefault(rank.start, JobRestart(event.step, [])).ranks.append(rank)
    for start, restart in list(found.items()):
        if _may_have_been_warming_up(run, restart):
            del found[start]
    for commit in () if first_start else commits[1:]:
        ranks = [each.rank for each in commit.rounds if each.committed]
        if all(each in commit.fresh and each.joined.t > commits[0].t for each in ranks):
            found[commit.key] = JobRestart(commit.step - 1, ranks)
    return list(found.values())


def _may_have_been_warming_up(run: Timeline, restart: JobRestart) -> bool:
    """Of a start from step 0 that a fault has ended before it saved. The next start shows the truth."""
    start = restart.ranks[0].start
    later = (rank.joined.t for rank in run.records.ranks if rank.joined.t > restart.t and rank.start != start)
    if restart.step or (end := next(later, None)) is None:
        return False
    writes = (each for each in run.records.file_operations if each.kind == "create" and each.step > 0)
    was_hit = any(restart.t < each.fired.t < end for each in run.records.injections.values())
    return was_hit and not any(restart.t < write.t < end for write in writes)
