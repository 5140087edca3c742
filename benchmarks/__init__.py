"""Times fusedops beside its peers and the card's ceilings: `python -m benchmarks --help`."""
