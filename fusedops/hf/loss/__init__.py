"""A language model's head and loss."""
