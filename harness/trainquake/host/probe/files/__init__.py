"""The files that a rank reads and writes."""
