"""Whether the job kept its work, and was back in time."""
