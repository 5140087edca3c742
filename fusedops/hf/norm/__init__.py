"""RMSNorm, LayerNorm, PolyNorm and gated norms."""
