"""Reports what a rank holds after each commit."""

from __future__ import annotations

import base64
import functools
import math
import time
from collections.abc import Callable
from typing import Any

from trainquake.host.probe.agent_link.link import Link
from trainquake.host.probe.state.readings import Extremes, Reading, Readings
from trainquake.host.probe.state.training import Optimizers, SyncedState
from trainquake.host.probe.tensors import graphs
from trainquake.host.protocol import Fields, combined
from trainquake.host.protocol.messages import Itemize, StopSampling, Weights
from trainquake.host.protocol.settings import SETTINGS
from trainquake.host.replay import sketch

#: Parameters, and the optimizers whose state goes with them.
Synced = tuple[list[Any], list[Any]]
#: However digests are sampled, this many are taken in a row after each change of the replicas' group.
_AFTER_A_CHANGE = 4
#: By default, digests of more than this many bytes are sampled, down to this share of the time.
_LARGE, _SHARE = 128 << 20, 0.015


class _LastCommit:
    """Keeps a step's weights alive, since the trainer's own variables may be gone at its exit."""

    def __init__(self, step: int, optimizers: Optimizers) -> None:
        self.step, self._parameters, self._optimizers = step, optimizers.parameters(), optimizers.inner()
        self._versions = [parameter._version for parameter in self._parameters]

    def state(self) -> Fields | None:
        """None if the job has changed its weights since, as by loading its best ones."""
        if self._versions != [parameter._version for parameter in self._parameters]:
            return None
        return SyncedState(self._parameters, self._optimizers).result()


class Commits:
    def __init__(self, link: Link, readings: Readings) -> None:
        self._link = link
        self._readings = readings
        self._optimizers = readings.inventory.optimizers
        self._is_sampling = True
        self._own_choice, self._reported_at = 1, -math.inf
        self._to_itemize = 0
        #: Whether other replicas hold the same variables, so that they are worth reading at commits.
        self.compares_variables = False
        self._last: _LastCommit | None = None
        self._group_id = self._group_since = -1

    def handle(self, message: Itemize | StopSampling) -> None:
        if isinstance(message, Itemize):
            self._to_itemize = _AFTER_A_CHANGE
        else:
            self._is_sampling = False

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
        is_before_the_end = self._is_sampling and step < (SETTINGS.last_step or math.inf)
        every = (SETTINGS.digest_every or self._own_choice) if is_before_the_end else 1
        in_this_group = step - self._group_since
        is_due = in_this_group < _AFTER_A_CHANGE or self._is_turn(step, every)
        is_sampled = SETTINGS.digest_every > 1 or (
            not SETTINGS.digest_every and self._readings.bytes > _LARGE
        )
        may_sample = is_before_the_end and is_sampled
        if is_sampled and not synced:
            self._last = _LastCommit(step, self._optimizers)
        if not is_due or graphs.is_ahead():
            left_out = {"state": None, "sampled_out": True, "sampling": may_sample, **more}
            self._link.round_event("digest", lambda: left_out)
            self._reported_at = began
            return
        # The search for variables is slow, so it is made ever less often.
        with_variables = self.compares_variables and (
            in_this_group < _AFTER_A_CHANGE or in_this_group.bit_count() == 1
        )
        reading, itemized = self._readings.take(with_variables=with_variables), self._to_itemize > 0
        self._to_itemize -= itemized
        shared = None
        if synced:
            weights, optimizers = synced()
            # What no sync covers has to stay equal by itself, or the replicas hold different models.
            shared = SyncedState([*weights, *self._optimizers.never_synced()], optimizers)
        is_large = self._readings.bytes > _LARGE
        extremes = self._readings.extremes(reading, skipped)
        send = functools.partial(self._send, reading, shared, extremes, itemized)
        if may_sample:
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
        if values := reading.values():
            more["variables"] = values
        state = shared.result() if shared else reading.state(by_part)
        parts = "".join(map(combined, by_part))
        self._link.event("digest", state=state, layout=reading.layout, parts=parts, **more)

    def report_last(self) -> None:
        """The job is exiting by itself, and may not have had a digest at its last step."""
        if self._last and (state := self._last.state()):
            self._link.event("holding", moment="exit", step=self._last.step, state=state)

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
