"""The built-in trainers. Their options are in `scenario/workloads/`."""
