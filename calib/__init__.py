"""Activation ranges, each layer's precision, and the search for it."""
