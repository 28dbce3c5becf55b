"""Looks for faults that a job does not survive, and makes each find as small as it can."""
