"""Letting users check on their own config that a sharded step is the stock one."""
