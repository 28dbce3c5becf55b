"""What goes into each step: batches, losses and recorded numbers."""
