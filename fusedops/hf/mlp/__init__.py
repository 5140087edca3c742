"""Gated MLPs. graph.py reads the structure from a trace of the forward, and patch.py runs it on our kernels."""
