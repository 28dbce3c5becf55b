"""Whatever makes many runs: the search for failures, and the doctor's trial of a cluster."""
