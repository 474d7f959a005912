"""The `needle` command, which tests whether a model finds one sentence in a long text."""
