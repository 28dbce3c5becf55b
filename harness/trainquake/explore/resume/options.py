"""What a user may say to `trainquake resume` and to `chaos.resume`, besides the command."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from trainquake.errors import BadInput
from trainquake.scenario.models import Profile

DEFAULT_BUDGET = "30m"
#: The keys of a scenario that stand for the command and for those options.
_OPTIONS = {
    "command": "COMMAND",
    "restart_args": "--restart-args",
    "ranks": "--ranks",
    "steps": "--steps",
}


@dataclass(frozen=True, kw_only=True)
class ResumeOptions:
    #: In seconds.
    budget: float
    strict: bool = False
    quick: bool = False
    #: Both as `Job` takes them.
    restart_args: str | Sequence[str] = ()
    ranks: str | int | Sequence[int] = ()
    steps: int | None = None
    profile: Profile = field(default_factory=Profile)
    label: str = ""


def in_terms_of_options(error: BadInput) -> BadInput:
    def renamed(key: str) -> str:
        name = key.removeprefix("job.").partition("[")[0]
        return _OPTIONS.get(name, key)

    return type(error)(problems=[(renamed(key), text) for key, text in error.problems])
