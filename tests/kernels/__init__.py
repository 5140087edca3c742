"""The raw kernels that serve several ops, called through `fusedops._C`."""
