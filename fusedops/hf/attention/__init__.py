"""Attention and its rotary embedding.

rope_probe.py finds which of rope_forms.py a model uses, and rope.py patches it in.

masks.py has a model make a lazy_mask.py in place of each dense mask, with the key_ranges.py that it stands for.
patch.py sends each layer's attention to interface.py, which runs the kernel if formula.py has recognised the model's
function. by_name.py reaches both through transformers' registries instead.
kept_tokens.py serves calls without their padding, and sdpa.py knows when torch's own kernels are the faster.
"""
