"""Runs kernels on PyTorch's tensors, to compare them with PyTorch's own results."""
