"""LeFF: `x + LeFF(LayerNorm(x))`, with the class token's bypass and the layout changes."""

KIND = "LeFF"
