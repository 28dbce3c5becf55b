"""Faults of the network between a victim's host and the run's other hosts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Self

from pydantic import model_validator

from trainquake.errors import BadInput
from trainquake.host.protocol import Component
from trainquake.scenario.faults.base import Fault
from trainquake.scenario.targets import SERVICES, Target
from trainquake.scenario.values import brief, choose

SIDES = ("all", "peers", *SERVICES)
_RATE = re.compile(r"(\d+\.?\d*|\.\d+)\s*([kKmMgG]?)(?:(Bps|B/s|bytes?/s)|(?i:bits?(?:/s)?|bps|b/s))")


def parse_side(value: object) -> str:
    if isinstance(value, str) and not re.search(r"\d", value):
        return choose(value, SIDES, "side")
    if (target := Target.parse(value)).is_one_rank:
        raise ValueError("a network fault cuts whole hosts; leave out the rank")
    return str(target)


def parse_bits_per_second(value: object) -> object:
    if isinstance(value, str) and (match := _RATE.fullmatch(value.strip())):
        value = float(match[1]) * 1000 ** " kmg".index(match[2].lower() or " ") * (8 if match[3] else 1)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1000 <= value <= 1e12:
        raise ValueError(
            f'{brief(value)} is not a rate from 1 kbit/s to 1000 Gbit/s; write "10Mbit" or "2MB/s"'
        )
    return value


class NetworkFault(Fault):
    @property
    def far_side(self) -> str:
        return str(getattr(self, "cut_from", "all"))

    @property
    def named_replicas(self) -> tuple[int, ...]:
        return () if self.far_side in SIDES else Target.parse(self.far_side).replicas

    @property
    def is_a_full_cut(self) -> bool:
        """Whether nothing at all can pass while it lasts."""
        is_partial = getattr(self, "flap", None) or getattr(self, "direction", "both") != "both"
        return self.kind in ("partition", "link-down") and not is_partial

    @model_validator(mode="after")
    def _two_sides(self) -> Self:
        if self.aim.service and self.needs == "rdma":
            raise BadInput(f"the {self.target} uses no RDMA; aim at a replica", "target")
        if (self.aim.service and self.far_side == self.target) or set(self.named_replicas) & set(
            self.aim.replicas
        ):
            raise BadInput("overlaps the target; nothing can be cut from itself", "cut_from")
        if self.named_replicas and not self.aim.replicas:
            service = self.aim.service
            other_way = (
                f'; for the {service}, aim at those replicas with cut_from = "{service}"' if service else ""
            )
            raise BadInput(f"names replicas, so the target has to name the other side{other_way}", "cut_from")
        return self

    def others(self, victim: Component, replicas: int, services: Sequence[str]) -> list[Component]:
        """Whom `victim` is cut from. Replicas that are named together as the target stay connected."""
        peers = [
            each
            for each in self.named_replicas or range(replicas)
            if each not in (victim, *self.aim.replicas)
        ]
        cut = [each for each in services if each != victim and self.far_side in ("all", each)]
        return [*cut] if self.far_side in services else [*peers, *cut]

    def label(self, victim: str | None = None) -> str:
        side = "" if self.far_side == "all" else f" from {self.far_side}"
        return super().label((victim or self.target) + side)
