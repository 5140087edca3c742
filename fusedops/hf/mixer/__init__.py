"""The layers of hybrid models that mix tokens without attention.

Their forwards call a convolution and a recurrence as global functions. patch.py copies a forward with ours in place of
those that convolution.py and delta_rule.py recognise, and padding.py serves a batch whose padding was dropped.
"""
