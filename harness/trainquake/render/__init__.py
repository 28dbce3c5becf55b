"""Reports: terminal, HTML and JUnit. They read a timeline and a result, and nothing else."""
