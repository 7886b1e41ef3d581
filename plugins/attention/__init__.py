"""Attention: `x + project(self_attention(qkv(LayerNorm(x))))`.

If its output has fewer tokens than its input, they are the first ones.
"""

KIND = "Attention"
