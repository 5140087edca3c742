"""Mixture-of-experts blocks."""
