"""The faults that a scenario can ask for, a module to each family. `injectors/` applies them."""

# Importing a family enters its kinds in KINDS.
from trainquake.scenario.faults import process, collective, network, hardware, mix  # noqa: F401, I001
from trainquake.scenario.faults.base import KINDS, AnyFault, Fault

__all__ = ["KINDS", "AnyFault", "Fault"]
