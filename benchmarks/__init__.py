"""The sections of `make bench` that need the host."""
