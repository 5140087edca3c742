"""Fusing neighbouring blocks within a layer. patch.py has its forward rewritten to call the helpers in joins.py."""
