"""Whom a fault is aimed at."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from trainquake.scenario.values import brief, slug
from trainquake.words import suggestion

ROLES = ("donor", "healer", "store-host")
_SELECTORS = ("random", "lighthouse", "all", *ROLES)
_REPLICAS = r"replicas?[:-]*\d{1,9}(?:-?,-?(?:replica[:-]*)?\d{1,9})*"
_TARGET = re.compile(rf"(?:({_REPLICAS})|([a-z-]+?))(?:-?/-?rank[:-]*(\d{{1,9}}))?")


@dataclass(frozen=True)
class Target:
    selector: str
    replicas: tuple[int, ...] = ()
    rank: int | None = None

    @staticmethod
    def parse(value: object) -> Target:
        if isinstance(value, list | tuple) and all(isinstance(each, str) for each in value):
            value = ",".join(value)
        if not isinstance(value, str):
            raise ValueError(f'{brief(value)} is not a target; write for instance "replica:2"')
        return _parse(value)

    def __str__(self) -> str:
        name = f"replica:{','.join(map(str, self.replicas))}" if self.replicas else self.selector
        return name if self.rank is None else f"{name}/rank:{self.rank}"

    def group(self, replicas: int) -> set[int]:
        """The replicas that are all hit by one occurrence; none if it has a single victim."""
        return set(range(replicas) if self.selector == "all" else self.replicas if self.replicas[1:] else ())


@functools.lru_cache(maxsize=4096)
def _parse(value: str) -> Target:
    match = _TARGET.fullmatch(slug(value))
    if match is None or (match[2] is not None and match[2] not in _SELECTORS):
        forms = ("replica:0", "replica:0/rank:0", *_SELECTORS)
        raise ValueError(f"unknown target {brief(value)}; {suggestion(slug(value), forms)}")
    rank = None if match[3] is None else int(match[3])
    if match[2] is None:
        return Target(
            "replica", tuple(sorted({int(number) for number in re.findall(r"\d+", match[1])})), rank
        )
    if rank is not None and match[2] == "lighthouse":
        raise ValueError('the lighthouse has no ranks; write "lighthouse"')
    return Target(match[2], (), rank)
