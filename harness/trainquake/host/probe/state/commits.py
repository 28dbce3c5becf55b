"""Reports what a rank holds after each commit."""

from __future__ import annotations

import base64
import functools
import math
import os
import time
from collections.abc import Callable
from typing import Any

from trainquake.host.probe.agent_link.link import Link
from trainquake.host.probe.state.readings import Extremes, Reading, Readings
from trainquake.host.probe.state.training import SyncedState
from trainquake.host.probe.tensors import graphs
from trainquake.host.protocol import Fields, combined
from trainquake.host.protocol.messages import Itemize, StopSampling, Weights
from trainquake.host.replay import sketch

#: Parameters, and the optimizers whose state goes with them.
Synced = tuple[list[Any], list[Any]]
#: However digests are sampled, this many are taken in a row after each change of the replicas' group.
_AFTER_A_CHANGE = 4
#: By default, digests of more than this many bytes are sampled, down to this share of the time.
_LARGE, _SHARE = 128 << 20, 0.015


class Commits:
    def __init__(self, link: Link, readings: Readings) -> None:
        self._link = link
        self._readings = readings
        self._optimizers = readings.inventory.optimizers
        self._every = int(os.environ.get("TRAINQUAKE_DIGEST_EVERY", 1))
        #: Until this step the probe chooses how often by itself. From it on, every step has its digest.
        self._sample_until = float(os.environ.get("TRAINQUAKE_SAMPLE_UNTIL", 0))
        self._own_choice, self._reported_at = 1, -math.inf
        self._to_itemize = 0
        self._group_id = self._group_since = -1

    def handle(self, message: Itemize | StopSampling) -> None:
        if isinstance(message, Itemize):
            self._to_itemize = _AFTER_A_CHANGE
        else:
            self._sample_until = 0

    def report(
        self,
        step: int,
        group_id: int,
        synced: Callable[[], Synced] | None,
        skipped: bool = False,
        **more: Any,
    ) -> None:
        """`synced` gives what the replicas now share, where that is not everything.

        `skipped` says that some optimizer sat the step out.
        """
        if group_id != self._group_id:
            self._group_id, self._group_since = group_id, step
        began = time.monotonic()
        may_sample = step < self._sample_until
        every = self._own_choice if may_sample else self._every
        is_due = step - self._group_since < _AFTER_A_CHANGE or self._is_turn(step, every)
        if not is_due or graphs.is_ahead():
            left_out = {"state": None, "sampled_out": True, "sampling": may_sample, **more}
            self._link.round_event("digest", lambda: left_out)
            self._reported_at = began
            return
        reading, itemized = self._readings.take(), self._to_itemize > 0
        self._to_itemize -= itemized
        shared = SyncedState(*synced()) if synced else None
        is_large = self._readings.bytes > _LARGE
        extremes = self._readings.extremes(reading, skipped)
        send = functools.partial(self._send, reading, shared, extremes, itemized)
        if may_sample and is_large:
            send = functools.partial(send, sampling=True)
        if reading.must_wait or not self._link.backlog.is_empty:
            self._link.backlog.add(functools.partial(send, step=step, **more))
        else:
            send(**more)
        interval, self._reported_at = began - self._reported_at, time.monotonic()
        cost = self._reported_at - began
        # Powers of two, so that replicas which choose differently still have steps in common.
        wanted = cost / (_SHARE * interval) if is_large else 1
        self._own_choice = 2 ** math.ceil(math.log2(min(max(wanted, 1), 32)))

    def _send(
        self, reading: Reading, shared: SyncedState | None, extremes: Extremes, itemized: bool, **more: Any
    ) -> None:
        by_part = reading.by_part()
        if itemized:
            more["items"] = "".join(by_part)
        if name := extremes.first_not_finite():
            more["not_finite"] = name
        state = shared.result() if shared else reading.state(by_part)
        parts = "".join(map(combined, by_part))
        self._link.event("digest", state=state, layout=reading.layout, parts=parts, **more)

    def for_replay(
        self, step: int, group_id: int, synced: Callable[[], Synced] | None, anchor_every: int
    ) -> Fields:
        """With `anchor_every`, this rank is the one that sends the whole weights now and then."""
        parameters, optimizers = self._optimizers.parameters(), self._optimizers.inner()
        if synced:
            # A replay knows only the optimizers' parameters, in their order, and those come first.
            shared, optimizers = synced()
            if optimizers:
                parameters = shared[: sum(len(group["params"]) for group in optimizers[0].param_groups)]
        if (
            not 0 < sum(each.numel() for each in parameters) <= sketch.MOST_WEIGHTS
            or not parameters[0].is_cpu
            # A GPU may still be filling it.
            or parameters[0].is_pinned()
        ):
            return {}
        if anchor_every and self._is_turn(step, anchor_every):
            weights = base64.b64encode(sketch.flat(parameters).numpy().tobytes()).decode()
            self._link.send(Weights(step, group_id, weights))
        return {"sketch": sketch.sketch(parameters, optimizers)}

    def _is_turn(self, step: int, every: int) -> bool:
        # While fragments stream, each has its turn in a run of consecutive steps.
        return step % every < max(1, len(self._optimizers.outer))
