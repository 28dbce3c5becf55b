"""torchft: replicas that a lighthouse forms into quorums, and that heal from each other."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence

from trainquake import words
from trainquake.history.events import ClockStarted, Event, Ready
from trainquake.history.records import Records
from trainquake.host.adapters import torchft
from trainquake.host.plugins.registry import IMPORTED, Check
from trainquake.scenario.models import Job
from trainquake.scenario.plan import Plan
from trainquake.stacks.base import EndRules, Mismatch, StartProblems, torchrun_variables
from trainquake.stacks.search import SearchRules
from trainquake.stacks.torchft import gradient_mean, peer_heal, quorum_continuity  # noqa: F401 (they register their checks)
from trainquake.stacks.torchft.endings import TorchftEndings
from trainquake.stacks.torchft.search import TorchftSearch
from trainquake.stacks.torchft.warnings import set_up_warnings

_TIMEOUT_VARIABLES = {"collective": "TORCHFT_TIMEOUT_SEC", "quorum": "TORCHFT_QUORUM_TIMEOUT_SEC"}


class Torchft:
    terms = torchft.TERMS
    checks: Sequence[Check] = tuple(each for each in IMPORTED.checks.values() if each.stack == "torchft")
    steps_after_recovery = peer_heal.FOLLOWED_STEPS + 1
    start_problems = StartProblems(
        not_used="ended without using torchft: it never built a Manager, or its Python runs with -E or -I."
        ' For a job that has no torchft, set job.stack = "pytorch"',
        not_joined="built no torchft Manager",
        not_ready="asked for no quorum",
    )
    endings: EndRules = TorchftEndings()
    needs_checkpoints = False

    def service(self, plan: Plan, name: str, address: str, port: int) -> list[str]:
        settings = {
            "bind": f"{'127.0.0.1' if address == '127.0.0.1' else '0.0.0.0'}:{port}",
            "min_replicas": plan.min_replicas,
            "join_timeout_ms": math.ceil(plan.timeout("join") * 1000),
            "heartbeat_timeout_ms": math.ceil(plan.timeout("heartbeat") * 1000),
            "quorum_tick_ms": 20,
        }
        return [f"{torchft.__name__}.lighthouse", json.dumps(settings)]

    def environment(self, plan: Plan, services: Mapping[str, str]) -> dict[str, str]:
        env = {"TORCHFT_LIGHTHOUSE": f"http://{services[torchft.LIGHTHOUSE]}"} if services else {}
        if plan.job.command and "stack" not in plan.job.model_fields_set:
            env["TRAINQUAKE_STACK_IS_DEFAULT"] = "1"
        # A built-in workload has its timeouts among its settings.
        for name, variable in _TIMEOUT_VARIABLES.items() if plan.job.command else ():
            is_given = variable in plan.variables or plan.job.takes(f"{name}_timeout")
            if (timeout := getattr(plan.job.timeouts, name)) is not None and not is_given:
                env[variable] = str(math.ceil(timeout))
        return env

    def world(self, job: Job, replica: int) -> Sequence[int]:
        return [replica]

    def command_variables(self, node: int, nodes: int) -> dict[str, int]:
        return torchrun_variables(node, nodes)

    def mismatch(self, records: Records, ready: Ready) -> Mismatch | None:
        plan = records.plan
        if plan.job.sync not in (None, ready.sync):
            fix = f'put sync = "{ready.sync}" beside the command'
            return Mismatch(
                "job.sync", f"is {plan.job.sync}, and the command trains with {ready.sync}; {fix}"
            )
        ranks = records.attempt(ready.replica, ready.attempt).ranks[ready.rank].joined.ranks
        for _, fault in plan.kinds():
            if (fault.aim.rank or 0) >= ranks:
                size = words.counted(ranks, "rank")
                return Mismatch(fault.kind, f"is aimed at {fault.target}, and a replica has {size}")
        return None

    def name_replicas(self, plan: Plan, replicas: Sequence[int]) -> str:
        return words.replicas(replicas)

    def announce(self, event: Event) -> str:
        return "all replicas are training" if isinstance(event, ClockStarted) else ""

    def search_rules(self, job: Job) -> SearchRules:
        return TorchftSearch(job)

    def warnings(self, records: Records) -> Iterable[str]:
        return set_up_warnings(records)
