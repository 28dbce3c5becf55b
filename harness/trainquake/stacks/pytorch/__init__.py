"""A plain PyTorch job: one group of ranks, which fail together and resume from a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from trainquake.history.events import Event, Ready, Resumed
from trainquake.history.records import Records
from trainquake.host.adapters import pytorch
from trainquake.host.plugins.registry import IMPORTED, Check
from trainquake.scenario.models import Job
from trainquake.scenario.plan import Plan
from trainquake.stacks.base import EndRules, Mismatch, StartProblems, torchrun_variables
from trainquake.stacks.pytorch import preemption  # noqa: F401 (it registers its check)
from trainquake.stacks.pytorch.endings import PytorchEndings
from trainquake.stacks.pytorch.search import PytorchSearch
from trainquake.stacks.search import SearchRules
from trainquake.words import listed


class Pytorch:
    terms = pytorch.TERMS
    checks: Sequence[Check] = tuple(each for each in IMPORTED.checks.values() if each.stack == "pytorch")
    steps_after_recovery = 3
    start_problems = StartProblems(
        not_used="ended without training: it stepped no torch optimizer, or its Python ignored PYTHONPATH",
        not_joined="made no forward pass in training mode",
        not_ready="made no backward pass",
    )
    endings: EndRules = PytorchEndings()
    needs_checkpoints = True

    def service(self, plan: Plan, name: str, address: str, port: int) -> list[str]:
        raise KeyError(name)

    def environment(self, plan: Plan, services: Mapping[str, str]) -> dict[str, str]:
        return {}

    def world(self, job: Job, replica: int) -> Sequence[int]:
        return range(job.replicas)

    def command_variables(self, node: int, nodes: int) -> dict[str, int]:
        # With these, frameworks would take a script that runs alone for a distributed one.
        return torchrun_variables(node, nodes) if nodes > 1 else {}

    def mismatch(self, records: Records, ready: Ready) -> Mismatch | None:
        return None

    def name_replicas(self, plan: Plan, replicas: Sequence[int]) -> str:
        return listed(map(plan.name_of, replicas))

    def announce(self, event: Event) -> str:
        return (
            f"the job resumed from step {event.step}" if isinstance(event, Resumed) else "the job is training"
        )

    def search_rules(self, job: Job) -> SearchRules:
        return PytorchSearch(job)

    def warnings(self, records: Records) -> Iterable[str]:
        job = records.plan.job
        if any(rank.saves for rank in records.ranks) and not (job.takes("run_dir") or job.takes("bucket")):
            yield (
                "the command has no {run_dir}, so it may resume from another run's checkpoints, as may its"
                " baselines; have it save under {run_dir}"
            )
