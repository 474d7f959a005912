"""Which rank holds which tokens, and the process groups that connect the ranks."""
