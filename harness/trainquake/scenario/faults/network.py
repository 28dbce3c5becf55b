"""Faults of the network between a victim's host and the run's other hosts."""

from __future__ import annotations

import re
from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from trainquake.errors import BadInput
from trainquake.scenario.faults.base import Fault, LastingFault
from trainquake.scenario.targets import Target
from trainquake.scenario.values import Duration, Interval, Share, brief, choose, one_of
from trainquake.wire import LIGHTHOUSE

_SIDES = ("all", "peers", "lighthouse")
_RATE = re.compile(r"(\d+\.?\d*|\.\d+)\s*([kKmMgG]?)(?:(Bps|B/s|bytes?/s)|(?i:bits?(?:/s)?|bps|b/s))")


def _far_side(value: object) -> str:
    if isinstance(value, str) and not re.search(r"\d", value):
        return choose(value, _SIDES, "side")
    if (target := Target.parse(value)).rank is not None:
        raise ValueError("a network fault cuts whole hosts; leave out the rank")
    return str(target)


def _bits_a_second(value: object) -> object:
    if isinstance(value, str) and (match := _RATE.fullmatch(value.strip())):
        value = float(match[1]) * 1000 ** " kmg".index(match[2].lower() or " ") * (8 if match[3] else 1)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1000 <= value <= 1e12:
        raise ValueError(
            f'{brief(value)} is not a rate from 1 kbit/s to 1000 Gbit/s; write "10Mbit" or "2MB/s"'
        )
    return value


class NetworkFault(Fault):
    on_host = True

    @property
    def far_side(self) -> str:
        return str(getattr(self, "cut_from", "all"))

    @property
    def named_replicas(self) -> tuple[int, ...]:
        return () if self.far_side in _SIDES else Target.parse(self.far_side).replicas

    @model_validator(mode="after")
    def _two_sides(self) -> Self:
        if self.far_side == self.target == "lighthouse" or set(self.named_replicas) & set(self.aim.replicas):
            raise BadInput("overlaps the target; nothing can be cut from itself", "cut_from")
        if self.named_replicas and not self.aim.replicas:
            other_way = '; for the lighthouse, aim at those replicas with cut_from = "lighthouse"'
            raise BadInput(f"names replicas, so the target has to name the other side{other_way}", "cut_from")
        return self

    def others(self, victim: int, replicas: int) -> list[int]:
        """Whom `victim` is cut from. Replicas that are named together as the target stay connected."""
        peers = [
            each
            for each in self.named_replicas or range(replicas)
            if each not in (victim, *self.aim.replicas)
        ]
        lighthouse = [LIGHTHOUSE] if victim != LIGHTHOUSE and self.far_side in ("all", "lighthouse") else []
        return lighthouse if self.far_side == "lighthouse" else peers + lighthouse

    def label(self, victim: str | None = None) -> str:
        side = "" if self.far_side == "all" else f" from {self.far_side}"
        return super().label((victim or self.target) + side)


class PacketFault(NetworkFault, LastingFault):
    cut_from: Annotated[str, BeforeValidator(_far_side)] = "all"
    direction: Annotated[str, one_of(("both", "inbound", "outbound"), "direction")] = "both"


class Partition(PacketFault):
    """Every packet is dropped. With `flap`, the cut comes and goes at that interval."""

    needs = "filter"
    kind: str = "partition"
    flap: Interval | None = None


class PacketLoss(PacketFault):
    """A share of the packets is dropped, at random."""

    needs = "filter"
    blocks = False
    kind: str = "packet-loss"
    loss: Share = 0.1


class Latency(PacketFault):
    """Each packet is `delay` late, give or take `jitter`."""

    needs = "queue"
    blocks = False
    kind: str = "latency"
    delay: Interval = 0.05
    jitter: Duration = 0.0

    @model_validator(mode="after")
    def _never_early(self) -> Self:
        if self.jitter > self.delay:
            raise BadInput("is more than the delay, and no packet can be early; lower it", "jitter")
        return self


class Bandwidth(PacketFault):
    """Each direction is capped at `rate`."""

    needs = "queue"
    blocks = False
    kind: str = "bandwidth"
    rate: Annotated[float, BeforeValidator(_bits_a_second)] = 10e6


class ConnectionReset(NetworkFault):
    """Open TCP connections are aborted, at both ends."""

    kind: str = "connection-reset"
    cut_from: Annotated[str, BeforeValidator(_far_side)] = "all"


class LinkDown(NetworkFault, LastingFault):
    """The host's network interface goes down."""

    needs = "link"
    kind: str = "link-down"
