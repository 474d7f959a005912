"""What a run or an export leaves for other tools to load."""
