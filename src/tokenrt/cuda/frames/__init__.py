"""Resizing frames and tinting masks on the GPU: tables, memory, and a check against the CPU."""
