"""The command line: one module for each command, the launcher, and the exit statuses."""
