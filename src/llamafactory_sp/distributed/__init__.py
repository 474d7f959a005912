"""The ranks of a job, and the process groups that connect them."""
