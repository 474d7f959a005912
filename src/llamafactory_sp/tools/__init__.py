"""What the commands other than `train` do."""
