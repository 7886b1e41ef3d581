"""Ops that stay standard ONNX nodes in the graph, and still have kernels of ours.

They are recognised after quantisation. So the graph keeps the Q/DQ form that TensorRT fuses, and in
a launch plan they can pass INT8 to each other. A recogniser must check every attribute, since
nothing compares its match with the graph.

Each file here that names a KIND is one op, with its RECOGNISERS, its `plan` and any kernel of its
own. An op that takes in nodes which smaller ops would also match sets GOES_FIRST.
"""
