"""Projections. weights.py says when a weight may be read, dense.py and lora.py then run it on our kernels, and
projection.py patches those that run in FP8, whose state is in fp8.py.
"""
