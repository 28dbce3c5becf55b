"""Trends from night to night: which figures got worse, on which night, and what changed then."""
