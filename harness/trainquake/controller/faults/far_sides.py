"""Who is on the far side of each network fault, and the interposer's rules on those hosts."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from trainquake.backends.channel import Channel
from trainquake.host.protocol import Component, is_service
from trainquake.host.protocol.messages import FarSide, RuleStatus, ServiceAddress, SocketRule


@dataclass
class _Relay:
    victim: Component
    #: The victim's at the time. Its fault ends with them.
    channels: list[Channel]
    others: Collection[Component]
    rule: SocketRule
    heard: dict[Channel, RuleStatus] = field(default_factory=dict)


class FarSides:
    def __init__(self, channels: Mapping[Component, list[Channel]], ports: Mapping[Component, int]) -> None:
        self._channels, self._ports = channels, ports
        self._relays: dict[int, _Relay] = {}

    def seen_from(self, viewer: Channel, others: Collection[Component]) -> FarSide:
        services = [
            ServiceAddress(name, channels[0].host.address, self._ports[name], name in others)
            for name, channels in self._channels.items()
            if isinstance(name, str)
        ]
        side = FarSide([], services)
        for component, channels in self._channels.items() if others else ():
            for host in (each.host for each in channels if each is not viewer):
                is_far, hello = component in others, host.hello
                # A replacement that has not said hello may have no address yet.
                if is_far and host.address and not is_service(component):
                    side.replicas.append(host.address)
                if hello and not is_service(component):
                    (side.aliases if is_far else side.spared).extend(hello.aliases)
                if hello and is_far and host.address == viewer.host.address and not host.isolated:
                    side.folders.append(hello.folder)
        return side

    def pass_on(self, rule: SocketRule, victim: Component, others: Collection[Component]) -> None:
        """The victim's agent wants that rule on the far side."""
        if not self._channels[victim][0].is_removed:
            relay = self._relays.setdefault(
                rule.injection, _Relay(victim, self._channels[victim], others, rule)
            )
            self._send(relay, rule)

    def heard(self, channel: Channel, status: RuleStatus) -> None:
        if relay := self._relays.get(status.injection):
            relay.heard[channel] = status
            self._answer(relay)

    def hosts_changed(self) -> None:
        for relay in list(self._relays.values()):
            rule = relay.rule
            if relay.channels[0].is_removed:
                rule = SocketRule(
                    injection=rule.injection, serial=rule.serial + 1, far_side=rule.far_side, is_last=True
                )
            self._send(relay, rule)

    def _far(self, relay: _Relay) -> list[Channel]:
        channels = (channel for other in relay.others for channel in self._channels[other])
        return [channel for channel in channels if channel.host.hello and not channel.is_removed]

    def _send(self, relay: _Relay, rule: SocketRule) -> None:
        relay.rule = rule
        for channel in self._far(relay):
            channel.send(dataclasses.replace(rule, far_side=self.seen_from(channel, [relay.victim])))
        if rule.is_last:
            del self._relays[rule.injection]
            # The victim's other hosts may still be waiting for an answer.
            relay.others = []
        self._answer(relay)

    def _answer(self, relay: _Relay) -> None:
        """Tell the victim's hosts, once the rule is in force on all of the far side."""
        rule, heard = relay.rule, relay.heard
        if all(channel in heard and heard[channel].serial == rule.serial for channel in self._far(relay)):
            problems = (
                f"on {each.host.name}, {heard[each].problem}" for each in heard if heard[each].problem
            )
            hits, waited = (
                sum(each.hits for each in heard.values()),
                sum(each.waited for each in heard.values()),
            )
            status = RuleStatus(rule.injection, rule.serial, hits, waited, next(problems, ""))
            for channel in relay.channels:
                channel.send(status)
