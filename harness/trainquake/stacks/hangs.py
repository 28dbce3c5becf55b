"""Reads the ranks' stacks of a job that stood still: who waits for whom, and for how long they will."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainquake import words
from trainquake.history.events import Frame, RecordedCollective, Stacks, StacksWanted
from trainquake.history.model import Rank
from trainquake.history.timeline import Timeline
from trainquake.judge.facts import HangResult, StackGroup
from trainquake.words import few, seconds

_PYTHONS = re.compile(r"^<|/lib/python3[\d.]*/(?!(site|dist)-packages/)")
_OURS = re.compile(r"(^|/)trainquake/host/(?!workloads/tiny_llama)")
_LIBRARYS = re.compile(r"-packages/|/torchft/")
_TORCHS = re.compile(r"-packages/(torch|torchft)/")
_DISPATCH = re.compile(r"/torch/(_ops\.py|_library/)")
#: What a rank waits for, by the first of these that its innermost frame matches as "file function".
_WAITS = (
    (r"/torchft/checkpointing/", "a heal"),
    (r"/torchft/manager\.py (_async_quorum|wait_quorum|start_quorum)", "a quorum"),
    (r"/torchft/manager\.py should_commit", "the vote on a commit"),
    (r"/torchft/process_group\.py (_create_pg|create_store|(re)?configure)", "a new process group"),
    (r"(?<!experiments)/torchft/|/torch/distributed/(distributed_c10d|.*collectives)\.py", "a collective"),
)
_MOST_HANGS = 3


class _Seen(NamedTuple):
    rank: Rank
    stacks: Stacks
    frames: tuple[Frame, ...]
    #: Empty if it waits for no peer.
    waits_for: str
    pending: RecordedCollective | None


def hangs(run: Timeline) -> list[HangResult]:
    """One for each stall that passed its budget, and for how the run ended. Equal ones count once."""
    over = [stall for stall in run.stalls if stall.seconds > run.plan.expect.max_stall]
    found: dict[object, HangResult] = {}
    for wanted, answers in run.records.stack_dumps.values():
        if answers and (wanted.t >= run.end or any(each.after.t <= wanted.t <= each.until for each in over)):
            hang = _hang(run, wanted, [_look_at(rank, stacks) for rank, stacks in answers.items()])
            culprits = [(*each.ranks, each.doing) for each in hang.groups if not each.is_waiting]
            found.setdefault(tuple(culprits) or hang.summary, hang)
    return list(found.values())[:_MOST_HANGS]


def hang_between(run: Timeline, start: float, end: float) -> HangResult | None:
    """By the last stacks that were taken in that time."""
    for wanted, answers in reversed(run.records.stack_dumps.values()):
        if answers and start <= wanted.t <= end:
            return _hang(run, wanted, [_look_at(rank, stacks) for rank, stacks in answers.items()])
    return None


def _look_at(rank: Rank, stacks: Stacks) -> _Seen:
    frames = stacks.frames
    if any(each.function == "wait_quorum" for each in frames):
        # torchft asks for the quorum, and sends or fetches state, on a thread of its own.
        helpers = (
            other for other in stacks.others if any(each.function == "_async_quorum" for each in other)
        )
        frames = next(helpers, ()) + frames
    innermost = next((each for each in frames if not _PYTHONS.search(each.file)), None)
    frames = tuple(each for each in frames if not (_PYTHONS.search(each.file) or _OURS.search(each.file)))
    # One that is older than its timeout has failed, which Gloo's recorder does not note.
    pending = next(
        (each for each in stacks.collectives if not each.finished and each.age < each.timeout), None
    )
    waits_for = ""
    if innermost and innermost.function == "_wait_for_the_others":
        waits_for = "the job to start"
    elif stacks.state == "running" and innermost and frames and "/host/injectors/" not in innermost.file:
        frame = next((each for each in frames if not _DISPATCH.search(each.file)), frames[0])
        place = f"{frame.file} {frame.function}"
        waits_for = next((what for pattern, what in _WAITS if re.search(pattern, place)), "")
        waits_for = waits_for or "a collective" * bool(pending)
    return _Seen(rank, stacks, frames, waits_for, pending if waits_for == "a collective" else None)


def _hang(run: Timeline, wanted: StacksWanted, seen: list[_Seen]) -> HangResult:
    alike = defaultdict(list)
    for each in sorted(seen, key=lambda each: (each.rank.replica, each.rank.joined.rank)):
        alike[each.frames, _doing(each)].append(each)
    groups = sorted(alike.values(), key=lambda group: (bool(group[0].waits_for), len(group)))
    stuck = [f"{_names(group)} {_doing(group[0])}" for group in groups if not group[0].waits_for]
    waiting = [group for group in groups if group[0].waits_for]
    present = {each.rank.replica for each in seen}
    absent = [each for each in range(run.plan.job.replicas) if each not in present and not wanted.left_behind]
    stuck += [f"{few(map(run.plan.name_of, absent))} down, or still starting"] * bool(absent)
    waits = [f"{_names(group)} {_doing(group[0])}" for group in waiting]
    if wanted.left_behind:
        summary = f"the others went on, with {few([*stuck, *waits], 3)}"
    elif not waiting:
        summary = f"no rank is seen to wait for another: {few(stuck, 3)}"
    elif stuck:
        summary = f"the others wait for {few(stuck, 3)}; {few(waits, 3)}"
    else:
        summary = f"all wait{', in different places' * (len(waiting) > 1)}: {few(waits, 3)}"
    timeouts: dict[str, list[_Seen]] = defaultdict(list)
    for group in waiting:
        timeouts[_timeout(run, group[0], seen)] += group
    whose = [name + f" on {_names(group)}" * (len(timeouts) > 1) for name, group in timeouts.items() if name]
    summary += f"; they are waiting out {few(whose, 4)}" * bool(whose)
    return HangResult(summary, list(map(_group, groups)), wanted.t)


def _names(group: list[_Seen]) -> str:
    if group[0].rank.joined.ranks == 1 and group[0].rank.joined.global_rank is None and len(group) < 9:
        return words.replicas(each.rank.replica for each in group)
    return few((each.rank.label for each in group), 4)


def _doing(seen: _Seen) -> str:
    if seen.stacks.state == "stopped":
        return "stopped by a signal"
    if not seen.frames:
        return "with no stack to be read"
    # The user's own line, or else their framework's.
    own = min(
        seen.frames, key=lambda each: (bool(_LIBRARYS.search(each.file)), bool(_TORCHS.search(each.file)))
    )
    line = f"at {os.path.basename(own.file)}:{own.line}" + f" (`{own.code}`)" * bool(own.code)
    if seen.pending:
        return f"in {seen.pending.name} number {seen.pending.number} {line}"
    if seen.waits_for:
        return f"waiting for {seen.waits_for} {line}"
    return "holding the GIL " * (seen.stacks.state == "holds-gil") + line


def _timeout(run: Timeline, waiter: _Seen, seen: list[_Seen]) -> str:
    joined, settings = waiter.rank.joined, run.records.service_settings
    if waiter.waits_for in ("a collective", "a new process group"):
        is_torchfts = "-packages/torchft/" in waiter.frames[0].file
        length = (
            waiter.pending.timeout if waiter.pending else joined.collective_timeout if is_torchfts else None
        )
        return "the process group's timeout" + (f" of {seconds(length)}" if length else "")
    if waiter.waits_for == "the job to start":
        return f"job.timeouts.start of {seconds(run.plan.timeout('start'))}"
    if waiter.waits_for != "a quorum":
        return f"the Manager's timeout of {seconds(joined.manager_timeout)}" if joined.manager_timeout else ""
    late = [each for each in seen if each.waits_for != "a quorum"]
    asking = {each.rank.replica for each in seen} - {each.rank.replica for each in late}
    # A replica that still sends heartbeats is waited for until the join timeout.
    name = "join" if any(each.stacks.state != "stopped" for each in late) else "heartbeat"
    length = settings.get(name) or run.plan.timeout(name)
    since = max((each.t for each in run.lineage.commits if each.t < waiter.stacks.t), default=0.0)
    least = int(settings.get("min_replicas", run.plan.min_replicas))
    if len(asking) >= least and len(asking) < run.plan.job.replicas and waiter.stacks.t - since < 2 * length:
        return f"the lighthouse's {name} timeout of {seconds(length)}"
    too_few = f", since min_replicas is {least}" * (len(asking) < least)
    return f"the quorum timeout of {seconds(joined.quorum_timeout)}{too_few}" if joined.quorum_timeout else ""


def _group(group: list[_Seen]) -> StackGroup:
    first = group[0]
    others = (list(_lines(frames)) for frames in first.stacks.others)
    return StackGroup(
        ranks=[each.rank.label for each in group],
        doing=_doing(first),
        stack=list(_lines(first.frames)),
        threads=[lines for lines in others if lines],
        collectives=[
            f"{each.name} number {each.number}, of {[list(size) for size in each.sizes]}:"
            f" {'finished' if each.finished else 'not finished'}, begun {seconds(each.age)} before"
            for each in first.stacks.collectives
        ],
        is_waiting=bool(first.waits_for),
    )


def _lines(frames: Sequence[Frame]) -> Iterator[str]:
    for each in reversed(frames):
        if not (_PYTHONS.search(each.file) or _OURS.search(each.file)):
            code = f"\n    {each.code}" * bool(each.code)
            yield f"{each.file.rpartition('-packages/')[2]}:{each.line} in {each.function}{code}"
