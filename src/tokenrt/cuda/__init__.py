"""The CUDA driver: the GPU, its streams and memory, and launching compiled kernels."""
