"""The run: the Trainer, its arguments, its logs and its output folder."""
