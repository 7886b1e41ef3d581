"""Turns a quantised graph into an ordered list of ops, and finds the nodes that no op covers."""

from graphlib import TopologicalSorter
from itertools import product

from onnx import NodeProto

from tokenrt import plugins
from tokenrt.bundle.fused import KEEPS_FP32
from tokenrt.plugins.standard.convert import dequantise
from tokenrt.plugins.standard.graph import MatchedOp, StoredTensor, TypedGraph


def recognise(graph: TypedGraph) -> tuple[list[MatchedOp], list[NodeProto]]:
    nodes = list(graph.model.graph.node)
    # Standard ops pass FP16 to each other, which would overflow where the graph keeps FP32.
    keeps_fp32 = any(each.key == KEEPS_FP32 for each in graph.model.metadata_props)
    ops = [] if keeps_fp32 else _standard_ops(graph, nodes)
    ops += _fused_ops(graph, nodes)
    uncovered = [n for n in nodes if n.name not in graph.covered and not graph.is_free(n)]
    return _in_order(ops, nodes), uncovered


def _standard_ops(graph: TypedGraph, nodes: list[NodeProto]) -> list[MatchedOp]:
    modules, found = [op.module for op in plugins.ops(is_fused=False).values()], []
    for goes_first in (True, False):
        turn = [each for each in modules if getattr(each, "GOES_FIRST", False) == goes_first]
        recognisers = [recogniser for each in turn for recogniser in each.RECOGNISERS]
        for node, recogniser in product(nodes, recognisers):
            if node.name not in graph.covered and (op := recogniser(graph, node)):
                found.append(op)
                graph.covered.update(op.covers)
    return found


def _fused_ops(graph: TypedGraph, nodes: list[NodeProto]) -> list[MatchedOp]:
    """The fused ops that no standard op covers. They read FP16, so INT8 inputs are converted."""
    found, conversions = [], {}
    for node in nodes:
        if node.name in graph.fused and node.name not in graph.covered:
            graph.covered.add(node.name)
            fused = graph.fused[node.name]
            reads = [graph.read(each) for each in node.input[: len(fused.inputs)]]
            for at, read in enumerate(reads):
                if read.scale is not None:
                    conversions[read.name] = dequantise(graph, read.name)
                    reads[at] = StoredTensor(read.name, read.name)
            found.append(MatchedOp(node.name, fused, reads, node.output, [node.name]))
    return [*found, *conversions.values()]


def _in_order(ops: list[MatchedOp], nodes: list[NodeProto]) -> list[MatchedOp]:
    """Sorts the ops topologically, close to the graph's order, to keep buffer lifetimes short."""
    producers = {name: at for at, op in enumerate(ops) for name in (*op.outputs, *op.parts)}
    places = {node.name: at for at, node in enumerate(nodes)}
    last_places = [max((places[name] for name in op.covers), default=0) for op in ops]
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for at, op in enumerate(ops):
        sorter.add(at, *(producers[read.stored] for read in op.inputs if read.stored in producers))
    sorter.prepare()
    ready, ordered = list[int](), []
    while sorter.is_active():
        ready += sorter.get_ready()
        ready.remove(earliest := min(ready, key=last_places.__getitem__))
        sorter.done(earliest)
        ordered.append(ops[earliest])
    return ordered
