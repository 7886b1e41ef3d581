"""The stages that make a bundle, one in each file."""
