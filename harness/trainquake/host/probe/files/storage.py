"""Tells the storage interposer, if it is preloaded, which rank this is and how far it has got."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading

from trainquake.host.probe.files import frames
from trainquake.host.protocol import Fields


class _Fields(ctypes.Structure):
    """As in `storage/requests.h`."""

    _fields_ = [
        (name, ctypes.c_int)
        for name in ("pid", "thread", "rank", "global_rank", "step", "background_step", "loading")
    ]


class StorageContext:
    def __init__(self) -> None:
        self._fields = _Fields()
        with contextlib.suppress(ValueError):
            library = ctypes.CDLL(None)
            self._fields = _Fields.in_dll(library, "trainquake_rank")
            frames.describe_to(library)
        self._fields.loading = True
        #: Whether the steps so far may be a warm-up, with the checkpoint still to be read.
        self.may_load_late = False
        self._last_save = -1

    def joined(self, rank: int, global_rank: int) -> None:
        fields = self._fields
        fields.pid, fields.thread = os.getpid(), threading.get_native_id()
        fields.rank, fields.global_rank = rank, global_rank
        # What a data loader's worker reads is no checkpoint.
        os.register_at_fork(after_in_child=self.has_loaded)

    def has_loaded(self) -> None:
        self._fields.loading = self.may_load_late = False

    def committed(self, step: int) -> None:
        self._fields.step, self._fields.loading = step, self.may_load_late

    def requester(self) -> Fields:
        """What the interposer says of this process with each operation."""
        fields = self._fields
        told = {
            name: getattr(fields, name) for name in ("pid", "rank", "global_rank", "step", "background_step")
        }
        if not fields.pid:
            ranks = {"rank": "LOCAL_RANK", "global_rank": "RANK"}
            told |= {name: int(os.environ.get(variable) or 0) for name, variable in ranks.items()}
        return told | {
            "process": os.getpid(),
            "is_loading": bool(fields.loading),
            "last_save": self._last_save,
        }

    def saves_in_the_background(self) -> None:
        """What other threads write from now on belongs to this step's save."""
        self._fields.background_step = self._fields.step

    def saves_for_another_thread(self, is_in_memory: bool) -> None:
        """A thread may upload that save some steps later, or write out one that is in memory."""
        self._last_save = self._fields.step
        if is_in_memory:
            self.saves_in_the_background()
