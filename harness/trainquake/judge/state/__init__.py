"""What the ranks hold, compared with each other and with what they held before."""
