"""Attention's rotary embedding. rope_probe.py finds which of rope_forms.py a model uses, and rope.py patches it in."""
