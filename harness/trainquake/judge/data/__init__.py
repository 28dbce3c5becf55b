"""What the job trained on."""
