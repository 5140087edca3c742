"""DPO and GRPO on `token_log_probs`, which never holds all the logits.

`labels` holds each position's next token, with -100 for the prompt and for padding. The earlier policy's
log-probabilities come from the same function under `no_grad`.
"""

import torch
from torch import Tensor

import fusedops


def dpo_loss(hidden: Tensor, weight: Tensor, labels: Tensor, reference_log_probs: Tensor, beta: float = 0.1) -> Tensor:
    """The first half of the sequences are the chosen ones, and the second half the rejected."""
    log_probs = fusedops.token_log_probs(hidden, weight, labels)
    chosen, rejected = (log_probs - reference_log_probs).sum(-1).chunk(2)
    return -torch.nn.functional.logsigmoid(beta * (chosen - rejected)).mean()


def grpo_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    clip: float = 0.2,
    entropy_bonus: float = 0.01,
) -> Tensor:
    """`advantages` has a value for each sequence."""
    log_probs, entropy = fusedops.token_log_probs(hidden, weight, labels, return_entropy=True)
    ratio, advantages = (log_probs - old_log_probs).exp(), advantages[:, None]
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    return -((gain + entropy_bonus * entropy) * (labels != -100)).sum() / (labels != -100).sum()


if __name__ == "__main__":
    hidden, weight, labels = torch.randn(4, 32, 64), torch.randn(1000, 64) / 8, torch.randint(1000, (4, 32))
    with torch.no_grad():
        reference = fusedops.token_log_probs(hidden, weight, labels)
    print(f"{dpo_loss(hidden, weight, labels, reference):.3f}")  # ln 2, while the two policies are equal
