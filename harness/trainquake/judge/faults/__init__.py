"""Whether the faults landed, and hit only their victims."""
