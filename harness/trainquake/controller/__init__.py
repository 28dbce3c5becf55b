"""Carries out a plan: starts the job, fires the faults, stores the history and has it judged."""
