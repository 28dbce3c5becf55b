"""What a job trained on, computed and left, compared with a run that had no fault."""
