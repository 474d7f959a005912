"""The `verify` command, which checks on a user's own config that a sharded step equals the stock one."""
