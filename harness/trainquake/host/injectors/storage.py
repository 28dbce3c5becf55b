"""Faults of the disk and of the bucket. Those of the disk act only on the run's own checkpoint files."""

from __future__ import annotations

import errno
import fnmatch
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Literal

from trainquake.host.injectors.victims import HostInjection
from trainquake.host.plugins.injection import Missed
from trainquake.host.plugins.keys import PositiveSeconds
from trainquake.host.plugins.registry import DEFAULT_DURATION, fault
from trainquake.host.protocol.terms import LOADING, SAVING
from trainquake.host.storage.damage import damage_file
from trainquake.host.storage.operations import Operation
from trainquake.host.storage.watcher import StorageWatcher
from trainquake.host.system import files
from trainquake.host.system.files import File, FileIdentity
from trainquake.host.system.linux import Process

_NEEDS_ROOM = ("create", "write", "finish writing", "mkdir", "symlink", "link")
#: With no duration, a disk is full for one save, and for no longer than this: a job may try again.
_ONE_SAVE = 1.0
#: The same for a bucket, whose clients wait between their tries.
_ONE_UPLOAD = 10.0


@fault("disk-full", manual=True, needs="storage", duration=0.0)
def disk_full(injection: HostInjection) -> None:
    """Writes fail with ENOSPC: those of the next save, or all for `duration`."""
    _intercept(
        injection, lambda each: each.kind in _NEEDS_ROOM, "failed with ENOSPC", errno.ENOSPC, _ONE_SAVE
    )


@fault("disk-error", manual=True, needs="storage", duration=0.0)
def disk_error(injection: HostInjection) -> None:
    """File operations fail with EIO: the next one, or all for `duration`. At `loading`, reads do."""
    _intercept(injection, lambda each: True, "failed with EIO", errno.EIO)


@fault("disk-slow", manual=True, needs="storage", duration=DEFAULT_DURATION, blocks=False)
def disk_slow(injection: HostInjection, delay: PositiveSeconds = 0.1) -> None:
    """For `duration`, each numbered file operation takes `delay` longer."""
    _intercept(injection, lambda each: each.number > 0, f"was held up for {delay:g} s", delay=delay)


@fault("bucket-error", manual=True, needs="storage", duration=0.0)
def bucket_error(injection: HostInjection, status: Literal[500, 503] = 500, whole_save: bool = False) -> None:
    """Requests get that `status`: the next one, the rest of a `whole_save`, or all for `duration`."""
    lasts = _ONE_UPLOAD if whole_save else 0.0
    _intercept(injection, lambda each: True, f"got status {status}", status, lasts, of_the_bucket=True)


@fault("bucket-slow", manual=True, needs="storage", duration=DEFAULT_DURATION, blocks=False)
def bucket_slow(injection: HostInjection, delay: PositiveSeconds = 1.0) -> None:
    """For `duration`, each request of a save or a load is answered `delay` later."""
    _intercept(injection, lambda each: True, f"was held up for {delay:g} s", delay=delay, of_the_bucket=True)


def _intercept(
    injection: HostInjection,
    applies: Callable[[Operation], bool],
    what: str,
    error: int = 0,
    rest_of_the_save: float = 0.0,
    delay: float = 0.0,
    of_the_bucket: bool = False,
) -> None:
    """The fault lands on the first operation that it applies to, and its duration counts from then."""
    watcher, request, lock = _watcher(injection), injection.request, threading.Lock()
    phase, lasts = LOADING if request.phase == LOADING else SAVING, injection.duration or rest_of_the_save
    hits: list[Operation] = []
    owners: set[Process] = set()
    end = math.inf

    def intercept(operation: Operation) -> int:
        nonlocal end
        is_aimed_at = operation.phase == phase and request.rank in (None, operation.rank)
        if not (is_aimed_at and bool(operation.request) == of_the_bucket and applies(operation)):
            return 0
        with lock:
            if not hits:
                with watcher.lock:
                    owners.update(watcher.numbering.owners)
                end = time.monotonic() + lasts
                injection.landed(
                    f"{operation.request or operation.kind} of {watcher.name(operation.path)} {what}"
                )
            elif time.monotonic() > end or not (
                injection.duration
                or (operation.owner in owners and operation.sequence.step == hits[0].sequence.step)
            ):
                return 0
            hits.append(operation)
        injection.closing.wait(delay)
        return error

    injection.on_time()
    watcher.interceptors.append(intercept)
    try:
        injection.applied()
        if not injection.wait(math.inf, lambda: hits, poll=0.02):
            where = "request to its bucket" if of_the_bucket else f"file operation under {watcher.folder}"
            raise Missed(f"the job made no such {where}")
        if injection.duration:
            injection.sleep_until(end)
        else:
            injection.wait(
                end - time.monotonic(), lambda: not any(owner.state() for owner in owners), poll=0.05
            )
    finally:
        watcher.interceptors.remove(intercept)
    if injection.duration:
        injection.ended(f"operations that it hit: {len(hits)}")


@fault("corrupt-checkpoint", manual=True, needs="storage", blocks=False)
def corrupt_checkpoint(
    injection: HostInjection, damage: Literal["flip", "truncate", "delete"] = "flip", file: str = ""
) -> None:
    """A file of the newest checkpoint is damaged: the largest, or one whose name matches `file`."""
    watcher = _watcher(injection)
    injection.on_time()
    with watcher.lock:
        names, step, proof = damage_newest(watcher, damage, file)
        for name in names:
            watcher.report_damage(injection.replica or 0, injection.request.attempt, name.path, step)
    injection.landed(f"{watcher.name(names[0].path)}, of step {step}, {proof}")


def damage_newest(watcher: StorageWatcher, damage: str, pattern: str) -> tuple[list[File], int, str]:
    """Returns the names that are damaged, the step of their save, and what has happened to them."""
    names = _newest(watcher, pattern)
    if damage == "delete":
        del names[1:]
    try:
        proof = damage_file(names, damage)
    except OSError as error:
        raise Missed(f"{watcher.name(names[0].path)} could not be damaged: {error}") from None
    watcher.damaged(names, is_deleted=damage == "delete")
    return names, watcher.written.pop(names[0].identity), proof


def _newest(watcher: StorageWatcher, pattern: str) -> list[File]:
    """The file to damage, under each name that the run has given it. One that matches comes first."""
    under_way = {operation.sequence.step for operation, _ in watcher.held.values()}
    names: dict[FileIdentity, list[File]] = {}
    matching: dict[FileIdentity, File] = {}
    for file in files.walk(watcher.folder):
        is_saved = file.identity in watcher.written and watcher.written[file.identity] not in under_way
        if is_saved and file.is_regular and file.status.st_size and watcher.ownership.owns(file):
            names.setdefault(file.identity, []).append(file)
            if not pattern or fnmatch.fnmatch(os.path.basename(file.path), pattern):
                matching[file.identity] = file
    if not matching:
        named = f" named {pattern}" if pattern else ""
        raise Missed(f"this host had saved no file{named} under {watcher.folder} by then")
    # A job may write small files of another kind at every step.
    least = 0 if pattern else max(file.status.st_size for file in matching.values()) / 2
    large = {identity for identity, file in matching.items() if file.status.st_size >= least}
    step = [step for identity, step in watcher.written.items() if identity in large][-1]
    of_that_step = (file for identity, file in matching.items() if watcher.written[identity] == step)
    chosen = max(of_that_step, key=lambda file: file.status.st_size)
    return sorted(names[chosen.identity], key=lambda file: file is not chosen)


@fault("power-loss", manual=True, needs="storage", fatal=True)
def power_loss(injection: HostInjection, loses: Literal["all", "data"] = "all") -> None:
    """Every process of the host is killed, and what was never synced is lost: "all" of it, or only "data"."""
    watcher = _watcher(injection)
    assert watcher.durability is not None
    sent = injection.on_time()
    with watcher.lock:
        victims = [each for each in injection.processes() if each.signal(signal.SIGKILL)]
        if not injection.wait(30, lambda: not any(each.state() for each in victims)):
            raise Missed("its processes outlived SIGKILL")
        # A file server has made each name safe before its client hears that it is there.
        loses_names = loses == "all" and not watcher.settings.is_shared
        lost = watcher.durability.lose(loses_names, watcher.on_replaced)
    shown = ", ".join(lost[:5]) + f" and {len(lost) - 5} more" * (len(lost) > 5)
    outcome = f"not synced, and so lost: {shown}" if lost else "everything had been synced"
    injection.landed(f"processes killed: {len(victims)}; {outcome}", at=sent)


def _watcher(injection: HostInjection) -> StorageWatcher:
    assert injection.victim.storage is not None
    return injection.victim.storage
