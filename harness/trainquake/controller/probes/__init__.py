"""What the controller asks of the ranks' probes, and what it answers them."""
