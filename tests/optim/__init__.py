"""fusedops.optim."""
