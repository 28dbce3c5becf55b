"""`trainquake tune`: finds the tightest timeouts that a scenario and its stragglers survive."""
