"""Projector: `X + softmax_L(X keys^T + bias) values`, with W_Q folded into the keys."""

KIND = "Projector"
KEEP_FP32 = frozenset({"logits", "biased", "softmax"})
