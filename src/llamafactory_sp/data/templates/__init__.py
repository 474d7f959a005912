"""Chat formats: from a conversation to the token ids of its prompts and answers."""
