"""A plain PyTorch job: one group of ranks, which fail together and resume from a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from trainquake.history.records import Records
from trainquake.host.adapters import pytorch
from trainquake.host.plugins.registry import Check
from trainquake.scenario.plan import Plan
from trainquake.stacks.base import StartProblems


class Pytorch:
    terms = pytorch.TERMS
    checks: Sequence[Check] = ()
    steps_after_recovery = 3
    start_problems = StartProblems(
        not_used="ended without training: it stepped no torch optimizer, or its Python ignored PYTHONPATH",
        not_joined="made no forward pass in training mode",
        not_ready="made no backward pass",
    )

    def service(self, plan: Plan, name: str, address: str, port: int) -> list[str]:
        raise KeyError(name)

    def environment(self, plan: Plan, services: Mapping[str, str]) -> dict[str, str]:
        return {}

    def warnings(self, records: Records) -> Iterable[str]:
        job = records.plan.job
        if any(rank.saves for rank in records.ranks) and not any(
            "{run_dir}" in each for each in job.command or ()
        ):
            yield (
                "the command has no {run_dir}, so it may resume from another run's checkpoints, as may its"
                " baselines; have it save under {run_dir}"
            )
