"""The controller's side of each training stack. The hosts' side is in `host/adapters/`."""

from trainquake.scenario.plan import Plan
from trainquake.stacks.base import Stack
from trainquake.stacks.pytorch import Pytorch
from trainquake.stacks.torchft import Torchft

STACKS: dict[str, Stack] = {"torchft": Torchft(), "pytorch": Pytorch()}


def stack_of(plan: Plan) -> Stack:
    return STACKS[plan.job.stack]
