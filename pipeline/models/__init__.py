"""The networks, in PyTorch. They take normalised RGB, (batch, 3, height, width)."""
