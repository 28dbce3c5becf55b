"""Makes a run and its reference runs, and has them judged."""
