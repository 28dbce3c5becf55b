"""Finds the trainer's state, and reports it."""
