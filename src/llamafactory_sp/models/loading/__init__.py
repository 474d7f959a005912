"""Reading a model's config, tokenizer and weights."""
