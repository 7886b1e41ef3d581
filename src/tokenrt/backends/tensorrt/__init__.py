"""TensorRT and TensorRT-RTX: building an engine, running one, and the plugin for our kernels."""
