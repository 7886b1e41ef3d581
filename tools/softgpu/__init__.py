"""A software GPU: a libcuda.so.1 that interprets PTX on the CPU, and a model of its time."""
