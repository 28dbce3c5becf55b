"""What trends need to know of one run, and what differs between two."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import msgspec

from trainquake.judge.result import Result
from trainquake.judge.verdict import RunVerdict
from trainquake.report.text import what_was_tested
from trainquake.report.trends.figures import figures_of, rounded

#: What a night ran with, by name. The names of versions and of settings have these in front.
Conditions = dict[str, str]
_VERSION, _SETTING = "version:", "setting:"
_OF_A_PLAN = ("job", "faults", "schedule", "expect", "seed", "time_scale")
_LONGEST = 300


class Night(msgspec.Struct, omit_defaults=True):
    """What became of one scenario, or of one test, on one occasion."""

    #: The same from night to night.
    name: str
    started: str
    verdict: RunVerdict
    #: Why it did not pass.
    summary: str = ""
    #: The checks that did not pass, each with its cause.
    causes: list[str] = []
    #: Empty for `resume`, and for a test that got no run as far as a result.
    orchestrator: str = ""
    seconds: float = 0.0
    #: When its pytest invocation started, if it had one.
    invocation: str = ""
    #: What became of its test, if that did not pass. A test may fail though its run passed.
    test_problem: str = ""
    #: Its test is marked xfail, or has passed with a run that did not.
    is_expected_to_fail: bool = False
    figures: dict[str, float] = {}
    loss_by_step: dict[int, float] = {}
    conditions: Conditions = {}

    @classmethod
    def of(cls, name: str, result: Result, plan: dict[str, Any] | None = None) -> Night:
        """`plan` is the run's `plan.json`, which has references in place of secrets."""
        return cls(
            name,
            result.started,
            result.verdict,
            "" if result.verdict == "pass" else result.summary,
            causes=[
                f"{check.name}: {check.cause or check.verdict}"
                for check in result.checks
                if check.verdict == result.verdict != "pass"
            ],
            orchestrator=result.orchestrator,
            seconds=round(result.seconds, 3),
            figures=figures_of(result),
            loss_by_step={step: rounded(loss) for step, loss in sorted(result.loss_by_step.items())[-4:]},
            conditions=what_was_tested(result) | versions_of(result) | _settings(plan or {}),
        )

    @property
    def is_good(self) -> bool:
        return self.is_expected_to_fail or (self.verdict == "pass" and not self.test_problem)

    @property
    def has_sound_figures(self) -> bool:
        """Those of a run that failed say little, and those of one that is meant to fail nothing."""
        return self.is_good and not self.is_expected_to_fail

    @property
    def problems(self) -> set[str]:
        """What is wrong, in words that are the same on each night that it is wrong in the same way."""
        if self.verdict == "pass":
            return {self.test_problem.partition(":")[0]}
        return set(self.causes or [self.verdict])

    @property
    def outcome(self) -> str:
        if self.is_expected_to_fail:
            return "expected failure"
        return "fail" if self.verdict == "pass" and self.test_problem else self.verdict


class ChangedCondition(msgspec.Struct, frozen=True):
    name: str
    #: None if it had none.
    before: str | None
    after: str | None

    def __str__(self) -> str:
        return f"{self.name} {_short(self.before, self.after)} → {_short(self.after, self.before)}"


def differences(before: Night, after: Night) -> list[ChangedCondition]:
    """The commit, the label and the command come first, then the versions, and then the settings."""
    old, new = before.conditions, after.conditions
    if old == new or not (old and new):
        return []
    # A run with no plan to be read, or one whose hosts never answered, says nothing of those.
    unknown = tuple(
        kind
        for kind in (_VERSION, _SETTING)
        if not all(any(key.startswith(kind) for key in own) for own in (old, new))
    )
    names = (name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    return [
        ChangedCondition(name.removeprefix(_VERSION).removeprefix(_SETTING), old.get(name), new.get(name))
        for name in sorted(
            names, key=lambda name: (name.startswith(_SETTING), name.startswith(_VERSION), name)
        )
        if not name.startswith(unknown)
    ]


def _short(text: str | None, other: str | None) -> str:
    """Of a long text, the part where it begins to differ from the other."""
    if text is None or len(text) <= _LONGEST:
        return "none" if text is None else text or '""'
    same = next(
        (at for at, pair in enumerate(zip(text, other or "", strict=False)) if pair[0] != pair[1]), None
    )
    start = max(0, (min(len(text), len(other or "")) if same is None else same) - _LONGEST // 4)
    return (
        ("..." if start else "")
        + text[start : start + _LONGEST]
        + ("..." if text[start + _LONGEST :] else "")
    )


def versions_of(result: Result) -> Conditions:
    found = defaultdict(set)
    for host in result.hosts:
        for name, version in (*host.versions.items(), *(("GPU", gpu) for gpu in host.gpus)):
            found[name].add(version)
    own = {"trainquake": result.version} if result.version else {}
    return own | {_VERSION + name: "/".join(sorted(versions)) for name, versions in found.items()}


def _settings(plan: dict[str, Any]) -> Conditions:
    """By the names that `--set` and a profile give them."""
    tables = {key: plan.get(key) for key in _OF_A_PLAN}
    if isinstance(profile := plan.get("profile"), dict):
        tables |= {key: profile.get(key) for key in ("backend", "device", str(profile.get("backend")))}
    found = {_SETTING + name: text for key, table in tables.items() for name, text in _leaves(key, table)}
    # That is the trainer.
    return {name: text for name, text in found.items() if name != f"{_SETTING}job.command"}


def _leaves(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, inner in value.items():
            if inner is not None:
                yield from _leaves(f"{name}.{key}", inner)
    elif value is not None and value != []:
        yield name, value if isinstance(value, str) else msgspec.json.encode(value).decode()
