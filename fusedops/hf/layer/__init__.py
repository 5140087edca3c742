"""Fusing neighbouring blocks within one layer."""
