"""Reports what a rank holds after each commit."""

from __future__ import annotations

import base64
import os
import queue
from collections.abc import Callable
from typing import Any

from trainquake.probe import sketch
from trainquake.probe.digest import wait_for_copies
from trainquake.probe.link import Link
from trainquake.probe.training import Optimizers, State
from trainquake.wire import Message, in_background

#: Parameters, and the optimizers whose state goes with them.
Synced = tuple[list[Any], list[Any]]
#: However digests are sampled, this many are taken in a row after each change of the quorum.
_AFTER_A_CHANGE = 4


class Commits:
    def __init__(self, link: Link, optimizers: Optimizers) -> None:
        self._link = link
        self._optimizers = optimizers
        self._every = int(os.environ.get("TRAINQUAKE_DIGEST_EVERY", 1))
        self._quorum = self._quorum_since = -1
        self._waiting: queue.SimpleQueue[tuple[int, State]] | None = None

    def report(self, step: int, quorum: int, synced: Callable[[], Synced] | None, **more: Any) -> None:
        """`synced` gives what the replicas now share, where that is not everything."""
        if quorum != self._quorum:
            self._quorum, self._quorum_since = quorum, step
        settled = step - self._quorum_since >= _AFTER_A_CHANGE
        if self._every > 1 and settled and not self._is_turn(step, self._every):
            self._link.event("digest", state=None, sampled_out=True, **more)
            return
        state = State(*synced()) if synced else self._optimizers.state()
        if state is None or not state.must_wait:
            self._link.event("digest", state=state and state.result(), **more)
            return
        if self._waiting is None:
            self._waiting = queue.SimpleQueue()
            in_background(self._report_later, self._waiting)
        self._waiting.put((step, state))

    def for_replay(
        self, step: int, quorum: int, synced: Callable[[], Synced] | None, anchor_every: int
    ) -> Message:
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
        ):
            return {}
        wait_for_copies(parameters)
        if anchor_every and self._is_turn(step, anchor_every):
            weights = base64.b64encode(sketch.flat(parameters).numpy().tobytes()).decode()
            self._link.send({"op": "weights", "step": step, "quorum": quorum, "weights": weights})
        return {"sketch": sketch.sketch(parameters, optimizers)}

    def _is_turn(self, step: int, every: int) -> bool:
        # While fragments stream, each has its turn in a run of consecutive steps.
        return step % every < max(1, len(self._optimizers.outer))

    def _report_later(self, waiting: queue.SimpleQueue[tuple[int, State]]) -> None:
        """The trainer goes on while the device works."""
        while True:
            step, state = waiting.get()
            with self._link.guard:
                self._link.event("digest", state=state.result(), step=step)
