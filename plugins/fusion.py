"""Replaces each match by its fused op, once the two have given the same numbers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from tokenrt import plugins
from tokenrt.backends.cpu import open_session
from tokenrt.graphs.groups import Definition, OpenGraph, group_of, layer_of
from tokenrt.graphs.nodes import LAYOUT_OPS, in_order, is_constant, lengths, prune, replace_tensor
from tokenrt.graphs.protos import infer_shapes, to_model
from tokenrt.plugins.matching import PICKS, Match, NearMissError

TOLERANCE = 1e-3


@dataclass
class Findings:
    matched: Counter[str] = field(default_factory=Counter)
    near_misses: list[str] = field(default_factory=list)


def fuse(graph: gs.Graph) -> tuple[OpenGraph, Findings]:
    opened, findings = OpenGraph(graph), Findings()
    for kind in plugins.kinds():
        pattern = plugins.part(kind, "pattern")
        for node in list(graph.nodes):
            if not node.outputs or group_of(node):  # an earlier match took it
                continue
            anchor = node.name
            try:
                if match := pattern.match(node):
                    _replace(opened, match, f"{kind.lower()}{findings.matched[kind]}")
                    findings.matched[kind] += 1
            except NearMissError as reason:
                findings.near_misses.append(
                    f"{anchor} looks like {kind}, but stays native: {reason}."
                )
                prune(graph)
    return opened, findings


def _replace(opened: OpenGraph, match: Match, name: str) -> None:
    graph = opened.graph
    old = _nodes_between(match.sources, match.output)
    group, output = match.define(Definition(graph, name))
    new = _nodes_between(match.sources, output)
    names = [node.name for node in old]
    kept, inside = {id(node) for node in new}, {id(node) for node in old}
    for node in old:
        for tensor in node.outputs:
            outside = [each for each in tensor.outputs if id(each) not in inside | kept]
            read = outside or any(tensor is each for each in graph.outputs)
            if read and tensor is not match.output and not _is_view_of(tensor, match.sources):
                reader = outside[0].name if outside else "the graph's output"
                raise NearMissError(f"{reader} also reads what {node.name} computes")
    batch = 1 if graph.inputs[0].shape[0] == 1 else 2
    _compare(match, (old, new), output, batch)
    with opened.rewiring():
        replace_tensor(graph, match.output, output)
    output.dtype, output.shape = match.output.dtype, match.output.shape
    group.replaces = [each for each in names if each not in map(layer_of, new)]
    opened.groups[name] = group
    prune(graph)
    if any(each.shape is None for each in group.inputs):
        infer_shapes(graph)


def _is_view_of(tensor: gs.Tensor, sources: Sequence[gs.Tensor]) -> bool:
    """A slice or a reshape of an input costs nothing to keep for its other reader."""
    while not any(tensor is each for each in sources):
        if not tensor.inputs or tensor.inputs[0].op not in LAYOUT_OPS | PICKS:
            return False
        tensor = tensor.inputs[0].inputs[0]
    return True


def _nodes_between(sources: Sequence[gs.Tensor], output: gs.Tensor) -> list[gs.Node]:
    nodes: dict[int, gs.Node] = {}
    stack = [output]
    while stack:
        tensor = stack.pop()
        if is_constant(tensor) or not tensor.name or any(tensor is each for each in sources):
            continue
        if not tensor.inputs:
            raise NearMissError("it also depends on other tensors")
        if id(node := tensor.inputs[0]) not in nodes:
            nodes[id(node)] = node
            stack += node.inputs
    return list(in_order(list(nodes.values())))


def _compare(
    match: Match, versions: tuple[list[gs.Node], list[gs.Node]], output: gs.Tensor, batch: int
) -> None:
    random = np.random.default_rng(0)
    sources = {each.name: each for each in match.sources}
    feeds = {}
    for name, tensor in sources.items():
        pairs = zip(lengths(tensor), tensor.shape, strict=True)
        shape = [length * (1 if isinstance(axis, int) else batch) for length, axis in pairs]
        is_pixels = tensor.dtype == np.uint8
        feeds[name] = (
            random.integers(0, 256, shape, np.uint8)
            if is_pixels
            else random.standard_normal(shape, np.float32)
        )
    results = []
    for nodes, last in zip(versions, (match.output, output), strict=True):
        model = to_model(nodes, list(sources.values()), [gs.Variable(last.name)])
        try:
            results.append(open_session(model, optimise=False).run(None, feeds)[0])
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise NearMissError("its axes are not laid out as the fused op's are") from error
    before, after = results
    # The residual is the same on both sides, so the error is measured against the rest.
    residual = next(iter(feeds.values()))
    size = np.abs(before - residual if before.shape == residual.shape else before).max()
    if before.shape != after.shape or not np.abs(after - before).max() <= TOLERANCE * size + 1e-6:
        raise NearMissError("it computes something else: an axis or the tokens' order differs")
