"""Patching a trainer of transformers' or TRL's. Nothing here imports either."""
