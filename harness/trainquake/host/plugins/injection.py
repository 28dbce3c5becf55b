"""One fault on one victim, as the function that applies it sees it."""

from __future__ import annotations

import contextlib
import inspect
import math
import os
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import Any

from trainquake.host.plugins.registry import PACKAGE, FaultKind
from trainquake.host.protocol import Fields, MissCode, event
from trainquake.host.protocol.messages import Applied, Inject, Message


class Inconclusive(Exception):
    """Raise this from a check that lacks its evidence, or from a fault that could not be applied.

    Its argument is the reason, which the reports show. The run cannot pass.
    """


class NotApplicable(Exception):
    """Raise this from a check that has nothing to say about this run. Its argument is the reason."""


class Missed(Inconclusive):
    """A built-in fault did not land."""

    def __init__(self, reason: str, code: MissCode = "failed") -> None:
        super().__init__(reason)
        self.code = code


class Injection:
    """What a fault's function is told of its victim.

    Attributes:
        replica: The victim's number, or None for a service such as the lighthouse.
        rank: The rank within that replica, for a fault inside a rank. Otherwise None.
        duration: How many seconds the fault is to last: 0 if it is instant, and infinity for "forever".
        seed: For random choices. It is the same when the run is repeated.
        folder: Where the job's commands run on this host, by default the scenario's folder.
        pids: The victim's processes on this host. Inside a rank, only that rank's own.
        optimizers: Inside a rank, the trainer's optimizers. Otherwise empty.
        parameters: Inside a rank, the tensors that those optimizers update. Otherwise empty.
    """

    def __init__(
        self, request: Inject, send: Callable[[Message | Fields], None], closing: threading.Event
    ) -> None:
        self.replica = request.component if isinstance(request.component, int) else None
        self.rank = (request.rank or 0) if request.in_rank else None
        duration = request.settings.get("duration", 0.0)
        self.duration: float = math.inf if duration == "forever" else duration
        self.seed = request.seed
        self.folder = request.cwd or os.getcwd()
        self.request = request
        #: Set when the run is ending.
        self.closing = closing
        self.has_landed = False
        self._send = send
        self._applied = False
        #: Further fields of its landing.
        self._more: Fields = {}

    @property
    def pids(self) -> list[int]:
        return [os.getpid()]

    @property
    def optimizers(self) -> list[Any]:
        return []

    @property
    def parameters(self) -> list[Any]:
        return []

    def landed(self, proof: str, at: float | None = None) -> None:
        """Give the proof now. A fault that ends its own process has to, since it never returns.

        Args:
            proof: What shows that the fault has taken effect.
            at: When it did, by `time.monotonic()`. The default is now.
        """
        at = time.monotonic() if at is None else at
        self._report_landing(proof, at)
        if not self.duration:
            self._send(event("fault-ended", injection=self.request.injection, proof="", t=at))

    def _report_landing(self, proof: str, at: float) -> None:
        self.has_landed = True
        self._send(
            event("fault-landed", injection=self.request.injection, proof=proof[:2000], t=at) | self._more
        )

    def ended(self, proof: str) -> None:
        self._send(event("fault-ended", injection=self.request.injection, proof=proof[:2000]))

    def missed(self, reason: str, code: MissCode = "failed") -> None:
        self._send(event("fault-missed", injection=self.request.injection, reason=reason, code=code))

    def on_time(self) -> float:
        """Wait until the fault is due, and return the time. A timed fault is sent ahead, to prepare."""
        if not self.sleep_until(self.request.due):
            raise Missed("the host closed first", "gone")
        return time.monotonic()

    def applied(self) -> None:
        """Let a rank that waits at the fault's phase go on."""
        if not self._applied:
            self._applied = True
            self._send(Applied(self.request.injection))

    def sleep_until(self, moment: float) -> bool:
        """Returns False if the run ends first."""
        return not self.closing.wait(None if math.isinf(moment) else max(0.0, moment - time.monotonic()))

    def wait(self, seconds: float, until: Callable[[], object], poll: float = 0.002) -> bool:
        """Whether `until` came true within `seconds`, and before the run's end."""
        deadline = time.monotonic() + seconds
        while not until():
            left = deadline - time.monotonic()
            if left <= 0 or self.closing.wait(min(poll, left)):
                return bool(until())
        return True

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever goes wrong in a fault's code makes the run inconclusive, and reaches nobody else."""
        try:
            yield
        except BaseException as error:
            told = isinstance(error, Inconclusive)
            reason = str(error) if told else f"its code crashed: {describe_error(error)}"
            if self.has_landed:
                what = "may not have been undone" if self.duration else "went wrong after it had landed"
                self._send(event("gap", reason=f"{self.request.kind} {what}: {reason}"))
                self.ended("")
                return
            if not told:
                self._send(event("gap", reason=f"{self.request.kind} did not land: {reason}"))
            self.missed(reason, error.code if isinstance(error, Missed) else "failed")


def describe_error(error: BaseException) -> str:
    """On one line, with the last place outside trainquake that it came through."""
    frames = list(traceback.extract_tb(error.__traceback__))
    frames = ([each for each in frames if not each.filename.startswith(PACKAGE)] or frames)[-1:]
    where = "".join(f" ({os.path.basename(frame.filename)}:{frame.lineno})" for frame in frames)
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}{where}"


def apply(kind: FaultKind, injection: Injection) -> Callable[[], None] | None:
    """Call a fault's function, and report its proof. Returns what waits out a lasting fault and undoes it."""
    keys = {each.name: injection.request.settings[each.name] for each in kind.parameters}
    if kind.manual:
        kind.function(injection, **keys)
        return None
    began = injection.on_time()
    result = kind.function(injection, **keys)
    lasting = result if inspect.isgenerator(result) else None
    proof = result if lasting is None else next(lasting, None)
    if not injection.has_landed:
        if not (isinstance(proof, str) and proof.strip()):
            if lasting is not None:
                _undo(lasting)
            how = "return" if lasting is None else "yield"
            raise Missed(f"it gave no proof; {how} a sentence that says what was seen")
        injection._report_landing(proof, began)
    elif not injection.duration:
        return None
    if lasting is None:
        # Not `began`: the victim may have made more steps before the fault took effect.
        injection.ended("")
        return None
    end = time.monotonic() + injection.duration

    def finish() -> None:
        injection.applied()
        injection.sleep_until(end)
        injection.ended(_undo(lasting))

    return finish


def _undo(lasting: Generator[Any, Any, Any]) -> str:
    """Run what follows the `yield`. It may return a sentence."""
    try:
        next(lasting)
    except StopIteration as stop:
        return stop.value if isinstance(stop.value, str) else ""
    lasting.close()
    raise Inconclusive("it yields more than once")
