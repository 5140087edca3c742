"""The losses: cross entropy, alone and fused with the head, and log-probabilities."""
