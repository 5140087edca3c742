"""Whole training steps of Hugging Face models. Each contender has a process of its own."""
