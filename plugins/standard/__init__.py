"""Ops that stay standard ONNX nodes in the graph, and still have kernels of ours.

They are recognised after quantisation. So the graph keeps the Q/DQ form that TensorRT fuses, and in
a launch plan they can pass INT8 to each other. A recogniser must check every attribute, since its
match is never run against the graph.

Each file here that defines KIND is one op, with its RECOGNISERS, its `plan` and any kernels. An op
sets GOES_FIRST if it covers nodes that smaller ops would also match.
"""
