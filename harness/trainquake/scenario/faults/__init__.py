"""The faults that a scenario can ask for. Most are declared beside their code, in `host/injectors/`."""

from trainquake.scenario.faults import host_loss, mix
from trainquake.scenario.faults.base import Fault
from trainquake.scenario.faults.kinds import KINDS, AnyFault

KINDS.add(host_loss.HostLoss)
KINDS.add(mix.Mix)

__all__ = ["KINDS", "AnyFault", "Fault"]
