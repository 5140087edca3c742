"""Mixture-of-experts blocks. experts.py, expert_list.py and llama4.py each patch one way of writing them. They share
probe.py and gate.py for recognising them, and speed.py for when the stock code is faster.
"""
