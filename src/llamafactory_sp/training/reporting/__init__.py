"""What a run tells its user: the terminal, the log file and the plots."""
