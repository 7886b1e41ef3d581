"""Drops the tokens that a head never reads, as early as they stop mattering."""

import onnx_graphsurgeon as gs

from tokenrt.graphs.nodes import (
    add_node,
    integers,
    is_among,
    is_constant,
    lengths,
    prune,
    replace_input,
)
from tokenrt.graphs.protos import infer_shapes


def drop_unread_tokens(graph: gs.Graph) -> None:
    """After ViT's last attention, each token is on its own, and the head reads only the first."""
    for add in [node for node in graph.nodes if node.op == "Add" and _is_tokens(node.outputs[0])]:
        x = add.outputs[0]
        if not (found := _per_token_nodes(x, graph)):
            continue
        nodes, count = found
        if count < x.shape[1] and any(node.op == "MatMul" for node in nodes):
            readers = list(x.outputs)
            kept = add_node(graph, "Slice", f"{add.name}.read", [x, *map(integers, (0, count, 1))])
            for reader in readers:
                replace_input(reader, x, kept)
            for tensor in (kept, *(node.outputs[0] for node in nodes)):
                tensor.dtype, tensor.shape = x.dtype, None
            prune(graph)
            infer_shapes(graph)
            return


def _is_tokens(tensor: gs.Tensor) -> bool:
    return len(tensor.shape) == 3 and lengths(tensor)[0] == 1 and isinstance(tensor.shape[1], int)


def _per_token_nodes(x: gs.Tensor, graph: gs.Graph) -> tuple[list[gs.Node], int] | None:
    """The nodes between `x` and the picks of its tokens, and how many leading tokens those need.

    None if anything else depends on `x`, or if those nodes depend on anything else.
    """
    tensors, nodes, count = [x], [], 0
    for tensor in tensors:  # it grows
        if is_among(tensor, graph.outputs):
            return None
        for node in tensor.outputs:
            if end := _end_of_pick(node):
                count = max(count, end)
            elif not _treats_tokens_alike(node):
                return None
            elif not is_among(node.outputs[0], tensors):
                nodes.append(node)
                tensors.append(node.outputs[0])
    inputs = (each for node in nodes for each in node.inputs if not is_constant(each))
    return (nodes, count) if all(is_among(each, tensors) for each in inputs) else None


def _end_of_pick(node: gs.Node) -> int | None:
    """One past the last token that a Gather or a Slice takes, counted from the start."""
    if node.op not in ("Gather", "Slice") or not all(map(is_constant, node.inputs[1:])):
        return None
    values = [each.values.ravel().tolist() for each in node.inputs[1:]]
    if node.op == "Gather":
        is_of_tokens = node.attrs.get("axis") == 1 and min(values[0]) >= 0
        return max(values[0]) + 1 if is_of_tokens else None
    is_of_tokens = values[2:] in ([[1]], [[1], [1]]) and 0 <= values[0][0] < values[1][0]
    return values[1][0] if is_of_tokens else None


def _treats_tokens_alike(node: gs.Node) -> bool:
    constants = [each.values for each in node.inputs if is_constant(each)]
    if not _is_tokens(node.outputs[0]):
        return False
    if node.op == "MatMul":
        return is_constant(node.inputs[1]) and constants[0].ndim == 2
    if node.op == "LayerNormalization" and node.attrs.get("axis", -1) not in (-1, 2):
        return False
    is_by_channel = all(each.size == (each.shape or (1,))[-1] for each in constants)
    return is_by_channel and node.op in ("LayerNormalization", "Gelu", "Relu", "Add", "Mul")
