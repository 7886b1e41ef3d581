"""Attention: `x + project(self_attention(qkv(LayerNorm(x))))`."""

KIND = "Attention"
