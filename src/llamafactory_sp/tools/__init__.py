"""The work of every command other than `train` and `env`."""
