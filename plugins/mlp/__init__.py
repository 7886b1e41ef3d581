"""Mlp: `x + project(gelu(expand(LayerNorm(x))))`, with any LayerScale folded into `project`."""

KIND = "Mlp"
