"""Projections: reading their weights, running them in FP8, and their adapters."""
