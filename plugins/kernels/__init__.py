"""Triton kernels, and pieces of them, that several ops share."""
