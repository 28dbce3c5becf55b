"""Decides when each fault fires, and gets it to its victim."""
