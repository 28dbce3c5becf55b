"""The host's side of a plain PyTorch job: the probe's hooks into torch itself."""

from trainquake.host.protocol.terms import Terms

TERMS = Terms(
    adapter=f"{__name__}.hooks",
    services=(),
    roles=(),
    roles_behind=(),
    before_step="before-forward",
    before_reduce="before-update",
    before_commit="before-update",
    after_commit="after-update",
    recovery_phases=(),
    continuity_check="lost-work",
    is_one_group=True,
)
