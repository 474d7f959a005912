"""The options: their declarations, how they are read from files and flags, and their checks."""
