"""Gets the hosts, and says what runs on each."""
