"""How checks and faults are declared, whether they are built in or a user's own."""

from trainquake.host.plugins.injection import Inconclusive, Injection, NotApplicable
from trainquake.host.plugins.keys import Seconds
from trainquake.host.plugins.registry import check, fault

__all__ = ["Inconclusive", "Injection", "NotApplicable", "Seconds", "check", "fault"]
