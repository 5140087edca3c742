"""Attention blocks, whose rotary embedding is fused."""
