"""Projector: `X + softmax_L(X keys^T + bias) values`, with W_Q folded into the keys."""

KIND = "Projector"
WIDE = frozenset({"logits", "biased", "softmax"})
