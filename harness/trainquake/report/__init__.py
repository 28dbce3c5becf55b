"""Reports: terminal, HTML, JUnit, Markdown, traces and trends. They read a timeline and a result only."""
