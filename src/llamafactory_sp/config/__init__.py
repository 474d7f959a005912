"""Options: declared once, read from files and flags, and validated."""
