"""ONNX graph tools, on GraphSurgeon: walking, editing, simplifying, and fused ops as groups."""
