"""For each training stack: the names that it defines, and the hooks by which the probe follows it."""

from trainquake.host.adapters import pytorch, torchft

TERMS = {"torchft": torchft.TERMS, "pytorch": pytorch.TERMS}
