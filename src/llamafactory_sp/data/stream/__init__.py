"""Training data that is read and tokenised as training goes: rows, buffers, steps, and dealing them to the ranks."""
