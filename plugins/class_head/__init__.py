"""ClassHead: for one token, `head(LayerNorm(x + project(gelu(expand(LayerNorm(x))))))`."""

KIND = "ClassHead"
