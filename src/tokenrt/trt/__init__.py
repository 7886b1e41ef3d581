"""TensorRT and TensorRT-RTX: the library, the builder and the plugin."""
