"""The layers of hybrid models that mix tokens without attention.

Their forwards call a convolution and a recurrence as global functions. functions.py finds those that convolution.py and
delta_rule.py recognise, and patch.py runs a copy of the forward with ours in their place. rewrite.py has that copy call
passes.py, which spares the copies between them. flow.py decides whether backward may convolve again. padding.py
serves a batch whose padding was dropped.
"""
