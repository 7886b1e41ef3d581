"""Tokenizer: `softmax_HW(filters X^T) X`, where the filters are a constant or a tensor."""

KIND = "Tokenizer"
KEEP_FP32 = frozenset({"rows", "columns", "logits", "softmax", "pool"})
