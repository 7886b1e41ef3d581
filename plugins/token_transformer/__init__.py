"""TokenTransformer: VT's transformer, with one head, no value projection, and ReLU in its MLP."""

KIND = "TokenTransformer"
