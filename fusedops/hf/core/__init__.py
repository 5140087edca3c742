"""What every kind of patch shares: probing a block, guarding it, and taking over its forward."""
