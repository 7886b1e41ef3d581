"""Rules that take the batch off a constant that was repeated for each image."""

import onnx_graphsurgeon as gs

from tokenrt.graphs.nodes import is_constant, lengths, producer, source


def broadcast_in_place_of_repeat(graph: gs.Graph, node: gs.Node) -> bool:
    """`weight.repeat(batch, 1, 1)` or `.expand(batch, -1, -1)`, where the op would broadcast it."""
    if node.op not in ("MatMul", "Add", "Mul"):
        return False
    for at, (tensor, other) in enumerate(zip(node.inputs, node.inputs[::-1], strict=True)):
        repeat = producer(tensor, "Expand", "Tile")
        if repeat is None or not is_constant(repeat.inputs[0]) or is_constant(other):
            continue
        # A constant that a softmax weights is learned tokens. Fused ops need those for each image.
        if producer(source(other), "Softmax"):
            continue
        values = repeat.inputs[0].values
        has_batch = other.shape[:1] == tensor.shape[:1] and len(other.shape) == values.ndim
        if has_batch and values.shape == tuple(lengths(tensor)):
            node.inputs[at] = gs.Constant(f"{node.name}.{at}", values)
            return True
    return False


RULES = (broadcast_in_place_of_repeat,)
