"""The public functions. On torch tensors they are differentiable; other arrays get the forward pass."""
