"""The host's side of torchft: the probe's hooks into it, and its lighthouse."""

from trainquake.host.protocol.terms import Phase, Terms

LIGHTHOUSE = "lighthouse"
DONOR, HEALER, STORE_HOST = "donor", "healer", "store-host"

RECONFIGURE = Phase("reconfigure")
SENDING = Phase("sending-to-peer", role=DONOR)
RECEIVING = Phase("receiving-from-peer", role=HEALER)

TERMS = Terms(
    adapter=f"{__name__}.hooks",
    services=(LIGHTHOUSE,),
    roles=(DONOR, HEALER, STORE_HOST),
    roles_behind=(HEALER,),
    before_step="before-quorum",
    before_reduce="before-allreduce",
    before_commit="before-commit",
    after_commit="after-commit",
    recovery_phases=(RECONFIGURE, SENDING, RECEIVING),
    continuity_check="quorum-continuity",
)
