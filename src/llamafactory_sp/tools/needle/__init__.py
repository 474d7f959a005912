"""`needle`: whether a model finds one sentence in a long text."""
