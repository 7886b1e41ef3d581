"""Brings any exporter's graph to the one form that the patterns and calibration expect."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise

import onnx_graphsurgeon as gs

from tokenrt.graphs.canonical import arithmetic, composites, layout
from tokenrt.graphs.canonical.shapes import freeze_shapes
from tokenrt.graphs.groups import group_of
from tokenrt.graphs.nodes import is_among, is_constant, prune
from tokenrt.graphs.protos import infer_shapes

Rule = Callable[[gs.Graph, gs.Node], bool]
RULES = (*composites.RULES, *arithmetic.RULES, *layout.RULES)


def canonicalise(graph: gs.Graph) -> None:
    """Every tensor gets a shape, and every node a plain, unique name and its own constants."""
    _name_nodes(graph)
    freeze_shapes(graph)
    simplify(graph)
    _name_nodes(graph)


def simplify(graph: gs.Graph, rules: Sequence[Rule] = RULES) -> None:
    """Apply the rules outside fused ops until none applies. A rule returns whether it applied."""
    changed = True
    while changed:
        changed = False
        for rule in rules:
            applied = False
            for node in list(graph.nodes):
                alive = any(each.outputs or each in graph.outputs for each in node.outputs)
                if alive and not group_of(node) and rule(graph, node):
                    applied = changed = True
            if applied:
                prune(graph)
                infer_shapes(graph)


def _name_nodes(graph: gs.Graph) -> None:
    """`/blocks.0/attn/qkv/MatMul` becomes `blocks.0.attn.qkv`; ranges are stored by these names."""
    taken: Counter[str] = Counter()
    for node in graph.nodes:
        parts = [part for part in re.sub(r"[^\w./]", "_", node.name).split("/") if part]
        if len(parts) > 1 and parts[-1] in ("Conv", "MatMul", "Gemm"):
            parts.pop()
        # A Sequential's children repeat its name: /layer1/layer1.0/conv1.
        parts = [a for a, b in pairwise([*parts, ""]) if not b.startswith(a + ".")]
        name = ".".join(parts) or node.op
        while taken[name]:
            taken[name] += 1
            name = f"{name}_{taken[name]}"
        taken[name] += 1
        node.name = name
        for at, tensor in enumerate(node.outputs):
            if tensor.name and not is_among(tensor, graph.outputs):
                tensor.name = f"{name}:{at}"
        node.inputs = [
            gs.Constant(f"{name}.{at}", each.values) if is_constant(each) else each
            for at, each in enumerate(node.inputs)
        ]
