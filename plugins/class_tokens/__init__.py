"""ClassTokens: each block's class token, stacked, with their positions added.

If it has a `norm`, its last input is the last block's token before its LeFF, of which
`x + LayerNorm(x)` is all that is left.
"""

KIND = "ClassTokens"
