"""Kernels turn blocks into an output and a log-sum-exp. Private library functions are called here only."""
