"""torchft: replicas that a lighthouse forms into quorums, and that heal from each other."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping, Sequence

from trainquake.history.records import Records
from trainquake.host.adapters import torchft
from trainquake.host.plugins.registry import IMPORTED, Check
from trainquake.scenario.plan import Plan
from trainquake.stacks.base import StartProblems
from trainquake.stacks.torchft import peer_heal, quorum_continuity  # noqa: F401 (they register their checks)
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

    def warnings(self, records: Records) -> Iterable[str]:
        return set_up_warnings(records)
