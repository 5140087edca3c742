"""Projections. weights.py says when a weight may be read, with lora.py, dropout.py and four_bit.py for the layers of
PEFT and bitsandbytes. dense.py and frozen.py then run it on our kernels. projection.py patches those that run in FP8,
whose state is in fp8.py; fp8_speed.py finds where that gains nothing.
"""
