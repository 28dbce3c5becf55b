"""Which libraries keep strangers from a run's servers, which have no authentication of their own."""

from __future__ import annotations

from trainquake.backends import abilities
from trainquake.backends.interposer import admission_library, loopback_library
from trainquake.errors import BadInput, Unsupported
from trainquake.host.network import ADMISSION, LOOPBACK
from trainquake.scenario.plan import Plan

OPEN_BATCH_JOB = (
    "the servers that the batch job starts are open to the cluster's network; use a private one, and set"
    " slurm.open_ports = true to say so"
)


def is_out_of_reach(plan: Plan) -> bool:
    """A batch job starts its servers itself, before any agent is on its nodes."""
    profile = plan.profile
    return plan.job.is_launcher and profile.backend != "local" and not profile.backend_config.open_ports


def guarding_libraries(plan: Plan) -> dict[str, bytes]:
    """By their names, in the order in which they are preloaded. They go before the network interposer."""
    profile = plan.profile
    is_local = profile.backend == "local"
    has_own_network = is_local and not abilities.no_namespaces(profile)
    if profile.backend_config.open_ports or has_own_network or is_out_of_reach(plan):
        return {}
    try:
        libraries = {LOOPBACK: loopback_library()} if is_local else {}
        # Monarch's worker runs any Python that it is sent, so even loopback is too open for it.
        if not is_local or plan.job.restart_policy.uses_monarch:
            libraries[ADMISSION] = admission_library()
    except Unsupported as error:
        # Not Unsupported, for which pytest would skip.
        raise BadInput(
            f"the job's servers would be open to the network, since {error}."
            f" To run them open, set {profile.backend}.open_ports = true in a profile"
        ) from None
    return libraries
