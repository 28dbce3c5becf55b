"""Each start from a checkpoint, with the saves and the steps that came before it."""

from __future__ import annotations

from dataclasses import dataclass

from trainquake.history.events import Resumed, Saved
from trainquake.history.lineage import Commit
from trainquake.history.subjects import Rank, Round
from trainquake.history.timeline import Timeline


@dataclass
class Resume:
    rank: Rank
    event: Resumed
    #: Every save at that step, with its writer.
    saves: list[tuple[Rank, Saved]]
    #: By step, the commits of the job as it was before, from the checkpoint's own on.
    before: dict[int, Commit]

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
        if event is None or not rank.rounds or rank.rounds[0].quorum.donor or event.t > run.end:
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
