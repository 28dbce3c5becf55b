"""What to run and what to break: models, loading, schedules and the plan."""
