"""PatchTokens: uint8 pixels to ViT's tokens, with the learned tokens and the positions."""

KIND = "PatchTokens"
