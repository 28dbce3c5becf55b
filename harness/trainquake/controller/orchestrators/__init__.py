"""An orchestrator starts each attempt of the services and the replicas."""

from trainquake.controller.faults.host_loss import HostLosses
from trainquake.controller.hosts.cluster import Cluster
from trainquake.controller.journal import Journal
from trainquake.controller.orchestrators.base import Orchestrator
from trainquake.controller.orchestrators.checkpoint_restart import CheckpointRestart
from trainquake.controller.orchestrators.monarch import Monarch
from trainquake.controller.orchestrators.own_launcher import OwnLauncher
from trainquake.controller.orchestrators.restart import Restart
from trainquake.controller.orchestrators.spawner import Spawner


def orchestrator_for(
    journal: Journal, cluster: Cluster, spawner: Spawner, losses: HostLosses, counts_replicas: bool
) -> Orchestrator:
    policy = journal.records.plan.job.restart_policy
    if journal.records.plan.job.is_launcher:
        return OwnLauncher(journal, cluster, spawner, counts_replicas)
    if policy.uses_monarch:
        return Monarch(journal, cluster, spawner, losses)
    if policy.restarts_whole_job:
        return CheckpointRestart(journal, spawner)
    return Restart(journal.records, spawner)
