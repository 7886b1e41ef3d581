"""TokenHead: the last LayerNorm and the head, on one token or on the mean of several.

A distilled network has two such heads, whose logits are added.
"""

KIND = "TokenHead"
