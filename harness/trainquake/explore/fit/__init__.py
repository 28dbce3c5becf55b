"""`trainquake init -- COMMAND`: watches a short run, and writes a scenario and a profile that fit it."""
