"""A check is a pure function from a run's timeline to a finding. These apply to every stack."""

# Importing a module registers its check.
from trainquake.checks import (  # noqa: F401
    blast_radius,
    data_accounting,
    exact_replay,
    faults_landed,
    loss_parity,
    lost_work,
    recovery_time,
    replica_agreement,
    resume_parity,
)
from trainquake.host.plugins.registry import IMPORTED

COMMON = [each for each in IMPORTED.checks.values() if each.is_built_in and not each.stack]
