"""A check is a pure function from a run's timeline to a finding. These apply to every stack."""

from trainquake.host.plugins.registry import IMPORTED

# Importing a module registers its check.
from trainquake.judge.data import data_accounting  # noqa: F401
from trainquake.judge.faults import blast_radius, faults_landed  # noqa: F401
from trainquake.judge.loss import exact_replay, loss_parity  # noqa: F401
from trainquake.judge.outcome import resume_parity  # noqa: F401
from trainquake.judge.progress import lost_work, recovery_time  # noqa: F401
from trainquake.judge.state import replica_agreement  # noqa: F401

COMMON = [each for each in IMPORTED.checks.values() if each.is_built_in and not each.stack]
