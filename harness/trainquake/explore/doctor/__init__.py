"""`trainquake doctor`: what works on this machine or on a cluster, and what to change."""
