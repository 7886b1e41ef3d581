"""ImageToTokens: uint8 pixels through CeiT's stem, to tokens with the class token and positions."""

KIND = "ImageToTokens"
RESCALED = frozenset({"stem", "pool", "patches"})
