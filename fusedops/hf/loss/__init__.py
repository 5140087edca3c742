"""A language model's head and loss. During a call with labels (patch.py), the head (head.py) returns lazy_logits.py's
tensor, which keeps its inputs (logit_sources.py) and what was done to it (logit_plan.py). adapted_heads.py serves
PEFT's heads, and trl_head.py TRL's.
"""
