"""Sees a job's file operations under its checkpoint folder, and knows what a crash would leave there."""
