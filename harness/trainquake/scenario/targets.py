"""Whom a fault is aimed at."""

from __future__ import annotations

import re
from dataclasses import dataclass

from trainquake.scenario.values import brief, slug
from trainquake.words import suggestion

ROLES = ("donor", "healer", "store-host")
_SELECTORS = ("random", "lighthouse", "all", *ROLES)
_TARGET = re.compile(r"(?:replica[:-]*(\d{1,9})|([a-z-]+?))(?:-?/-?rank[:-]*(\d{1,9}))?")


@dataclass(frozen=True)
class Target:
    selector: str
    replica: int | None = None
    rank: int | None = None

    @classmethod
    def parse(cls, value: object) -> Target:
        text = slug(value) if isinstance(value, str) else ""
        match = _TARGET.fullmatch(text)
        if match is None or (match[2] is not None and match[2] not in _SELECTORS):
            forms = ("replica:0", "replica:0/rank:0", *_SELECTORS)
            raise ValueError(f"unknown target {brief(value)}; {suggestion(text, forms)}")
        rank = None if match[3] is None else int(match[3])
        if match[2] is None:
            return cls("replica", int(match[1]), rank)
        if rank is not None and match[2] == "lighthouse":
            raise ValueError('the lighthouse has no ranks; write "lighthouse"')
        return cls(match[2], None, rank)

    def __str__(self) -> str:
        name = self.selector if self.replica is None else f"replica:{self.replica}"
        return name if self.rank is None else f"{name}/rank:{self.rank}"
