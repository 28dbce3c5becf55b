"""Whom a fault is aimed at."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from trainquake.host.adapters import TERMS
from trainquake.scenario.values import brief, slug
from trainquake.words import suggestion

ROLES = [role for terms in TERMS.values() for role in terms.roles]
SERVICES = [name for terms in TERMS.values() for name in terms.services]
_SELECTORS = ("random", *SERVICES, "all", *ROLES)
_REPLICAS = r"(?:replica|node)s?[:-]*\d{1,9}(?:-?,-?(?:(?:replica|node)[:-]*)?\d{1,9})*"
_RANK = re.compile(r"rank[:-]*(\d{1,9})")
_TARGET = re.compile(rf"(?:({_REPLICAS})|([a-z-]+?))(?:-?/-?(rank|stage)[:-]*(\d{{1,9}}))?")


@dataclass(frozen=True)
class Target:
    selector: str
    replicas: tuple[int, ...] = ()
    rank: int | None = None
    #: Of a pipeline. It stands for the first rank that holds that stage.
    stage: int | None = None

    @staticmethod
    def parse(value: object) -> Target:
        if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
            value = ",".join(value)
        if not isinstance(value, str):
            raise ValueError(f'{brief(value)} is not a target; write for instance "replica:2"')
        return _parse(value)

    def __str__(self) -> str:
        if self.is_global_rank:
            return f"rank:{self.rank}"
        name = f"{self.selector}:{','.join(map(str, self.replicas))}" if self.replicas else self.selector
        if self.stage is not None:
            return f"{name}/stage:{self.stage}"
        return name if self.rank is None else f"{name}/rank:{self.rank}"

    @property
    def is_one_rank(self) -> bool:
        return self.rank is not None or self.stage is not None

    @property
    def is_global_rank(self) -> bool:
        """Whether `rank` counts over the whole job, and not within a replica."""
        return self.selector == "rank"

    @property
    def service(self) -> str | None:
        return self.selector if self.selector in SERVICES else None

    def group(self, replicas: int) -> set[int]:
        """The replicas that are all hit by one occurrence; none if it has a single victim."""
        return set(range(replicas) if self.selector == "all" else self.replicas if self.replicas[1:] else ())


@functools.lru_cache(maxsize=4096)
def _parse(value: str) -> Target:
    if alone := _RANK.fullmatch(slug(value)):
        return Target("rank", (), int(alone[1]))
    match = _TARGET.fullmatch(slug(value))
    if match is None or (match[2] is not None and match[2] not in _SELECTORS):
        forms = ("replica:0", "replica:0/rank:0", "replica:0/stage:0", "node:0", "rank:0", *_SELECTORS)
        raise ValueError(f"unknown target {brief(value)}; {suggestion(slug(value), forms)}")
    within = {match[3]: int(match[4])} if match[3] else {}
    if match[2] is None:
        return Target(
            "node" if match[1].startswith("node") else "replica",
            tuple(sorted({int(number) for number in re.findall(r"\d+", match[1])})),
            **within,
        )
    if within and match[2] in SERVICES:
        raise ValueError(f'the {match[2]} has no {match[3]}s; write "{match[2]}"')
    return Target(match[2], (), **within)
