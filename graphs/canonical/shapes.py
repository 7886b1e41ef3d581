"""Runs a graph at two batch sizes, to learn its shapes and to fold all that does not change."""

import numpy as np
import onnx_graphsurgeon as gs
from onnx import helper

from tokenrt.backends.cpu import open_session
from tokenrt.errors import TokenrtError
from tokenrt.graphs.nodes import add_node, integers, is_constant, lengths, prune
from tokenrt.graphs.protos import infer_shapes, to_model

RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze"}


def freeze_shapes(graph: gs.Graph) -> None:
    tensors = [each for node in graph.nodes for each in node.outputs if each.name]
    known = _independent_of_pixels(graph)
    runs = _trace(graph, tensors, known)
    for tensor in tensors:
        small, large = (run[f"{tensor.name}:shape"].tolist() for run in (runs[0], runs[-1]))
        if len(small) != len(large):
            raise TokenrtError(
                f"{tensor.name} loses its batch axis at batch 1. Use flatten(1), not squeeze()."
            )
        tensor.shape = [
            one if one == two else "batch" if one == 1 else f"{one}*batch"
            for one, two in zip(small, large, strict=True)
        ]
        tensor.dtype = runs[0][f"{tensor.name}:sample"].dtype
    for node in list(graph.nodes):
        for at, tensor in enumerate(node.inputs):
            if tensor.name in known and np.array_equal(runs[0][tensor.name], runs[-1][tensor.name]):
                node.inputs[at] = gs.Constant(f"{node.name}.{at}", runs[0][tensor.name])
        _freeze_target_shape(graph, node)
    prune(graph)
    infer_shapes(graph)


def _independent_of_pixels(graph: gs.Graph) -> set[str]:
    known: set[str] = set()
    for node in graph.nodes:
        given = all(
            is_constant(each) or each.name in known or not each.name for each in node.inputs
        )
        if given or node.op in ("Shape", "Size"):
            known.update(each.name for each in node.outputs if each.name)
    return known


def _trace(
    graph: gs.Graph, tensors: list[gs.Tensor], known: set[str]
) -> list[dict[str, np.ndarray]]:
    """For each batch size: every tensor's shape and first value, and each `known` tensor whole.

    The first value is there only to give the tensor's type.
    """
    model = to_model(graph.nodes, graph.inputs, [])
    for name, value in (("flat", -1), ("zero", 0), ("one", 1)):
        model.graph.node.append(helper.make_node("Constant", [], [f":{name}"], value_ints=[value]))
    names = sorted(known)
    for name in (tensor.name for tensor in tensors):
        names += [f"{name}:shape", f"{name}:sample"]
        shape = helper.make_node("Shape", [name], [f"{name}:shape"])
        flat = helper.make_node("Reshape", [name, ":flat"], [f"{name}:flat"])
        sample = helper.make_node("Slice", [f"{name}:flat", ":zero", ":one"], [f"{name}:sample"])
        model.graph.node.extend([shape, flat, sample])
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    (images,) = graph.inputs
    runs = []
    try:
        session = open_session(model, optimise=False)
        for batch in (1,) if images.shape[0] == 1 else (1, 2):
            feed = {images.name: np.zeros((batch, *images.shape[1:]), images.dtype)}
            runs.append(dict(zip(names, session.run(names, feed), strict=True)))
    except Exception as error:  # ONNX Runtime's errors share no other base
        reason = str(error).splitlines()[0][:300]
        raise TokenrtError(f"The graph does not run at batch {len(runs) + 1}: {reason}") from error
    return runs


def _freeze_target_shape(graph: gs.Graph, node: gs.Node) -> None:
    """Give the target shape as constants, so that the nodes that computed it can be pruned."""
    if node.op not in (*RESHAPES, "Expand", "Resize"):
        return
    x, shape = node.inputs[0], node.outputs[0].shape
    varying = [at for at, axis in enumerate(shape) if not isinstance(axis, int)]
    if node.op in RESHAPES and len(varying) <= 1 and 0 not in shape:
        target = integers(*(-1 if at in varying else axis for at, axis in enumerate(shape)))
        node.op, node.attrs = "Reshape", {}
        node.inputs = [x, gs.Constant(f"{node.name}.1", target)]
    elif node.op == "Expand" and varying == [0] and shape[0] == "batch":
        whole = add_node(graph, "Shape", f"{node.name}.shape", graph.inputs)
        batch = add_node(graph, "Gather", f"{node.name}.batch", [whole, integers(0)])
        parts = [batch, integers(*shape[1:])]
        node.inputs[1] = add_node(graph, "Concat", f"{node.name}.target", parts, axis=0)
    elif node.op == "Resize":
        scales = np.divide(lengths(node.outputs[0]), lengths(x)).astype(np.float32)
        if len(node.inputs) == 4 and "axes" not in node.attrs and not (scales % 1).any():
            node.attrs.pop("keep_aspect_ratio_policy", None)
            node.inputs = [x, gs.Variable.empty(), gs.Constant(f"{node.name}.2", scales)]
