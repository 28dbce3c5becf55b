"""What the probe does to a job so that two runs can be compared, or a cause can be proved."""
