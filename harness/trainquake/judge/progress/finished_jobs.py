"""A job that is started again when it has finished ends, trains no further, and leaves its results alone."""

from __future__ import annotations

from collections.abc import Iterator

from trainquake.history.checkpoints import path_pattern
from trainquake.history.timeline import Timeline
from trainquake.host.protocol import DATA
from trainquake.judge.anomaly import Anomaly
from trainquake.words import seconds


def anomalies_when_finished(run: Timeline) -> Iterator[Anomaly]:
    records, ending = run.records, run.records.ending
    if (again := records.restarted_when_finished) is None or ending is None:
        return
    facts: dict[str, object] = {"last": again.step}
    commits = [commit for commit in run.lineage.commits if commit.t > again.t]
    if further := next((commit for commit in commits if commit.step > again.step), None):
        yield Anomaly("trains on when finished", further.t, further.step, facts=facts)
    elif ending.reason == "stalled":
        waited = seconds(run.end - max([again.t, *(commit.t for commit in commits)]))
        yield Anomaly("hangs when finished", run.end, facts=facts | {"waited": waited})
    elif ending.reason == "job-ended" and records.files_left and not commits:
        # Where it has made its last steps again, resume-parity compares its files.
        for path, digest in sorted(records.files_when_finished.items()):
            now = records.files_left.files.get(path)
            if digest.startswith(DATA) and now != digest and not (now is None and _was_pruned(run, path)):
                how = "left other tensors in" if now else "deleted"
                yield Anomaly("results spoilt when finished", run.end, part=path, facts=facts | {"how": how})


def _was_pruned(run: Timeline, path: str) -> bool:
    """A job may keep only its last few checkpoints, and save one more before it ends."""
    left = run.records.files_left.files if run.records.files_left else {}
    return any(path_pattern(other) == path_pattern(path) for other in left)
