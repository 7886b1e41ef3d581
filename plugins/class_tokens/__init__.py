"""ClassTokens: each block's class token, stacked, with their positions added.

If it has a `norm`, its last input is the last block's class token before that block's LeFF. On a
class token, LeFF is only `x + LayerNorm(x)`, which this op then computes.
"""

KIND = "ClassTokens"
