"""Ring attention: the schedule, the transport and the kernels."""
