"""The loss against a baseline, and the weights against a replay."""
