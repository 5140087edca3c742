"""FP8: casts, products, recipes, scales and parameters."""
