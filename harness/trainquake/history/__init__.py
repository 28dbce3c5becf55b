"""The events of a run, how they are stored, and the timelines derived from them."""
