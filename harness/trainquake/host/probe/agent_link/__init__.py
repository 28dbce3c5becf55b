"""What the probe and its agent say to each other."""
