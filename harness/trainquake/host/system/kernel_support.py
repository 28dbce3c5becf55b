"""Finds out which network faults this kernel can do."""

from collections.abc import Iterable

from trainquake.host.system import nftables
from trainquake.host.system.packet_queue import PacketQueue


def lacking(scope: Iterable[bytes] = ()) -> dict[str, str]:
    """What this kernel cannot do for these faults, and what would allow it. Its rules match no packet."""
    found = {}
    for need, action, modules in (
        ("filter", nftables.drop(0.5), "nf_tables nft_numgen"),
        ("queue", nftables.enqueue(0), "nf_tables nft_compat xt_NFQUEUE nfnetlink_queue"),
    ):
        try:
            with nftables.RuleTable(["inbound"], [nftables.Peer("255.255.255.254")], scope) as table:
                table.apply(action)
                if need == "queue":
                    with PacketQueue(lambda now, *_: now, False):
                        pass
        except OSError as error:
            found[need] = (
                f"the kernel refused its rules ({error.strerror}); as root, run: modprobe -a {modules}"
            )
    return found
