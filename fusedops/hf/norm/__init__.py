"""Norms. probe.py finds the kernel for an RMSNorm, LayerNorm or PolyNorm, and patch.py runs it. gated.py does both for
norms with a gate.
"""
