"""A shipped graph as a list of ops, in order, and the nodes that no op covers."""

from graphlib import TopologicalSorter

from onnx import NodeProto

from tokenrt.fused import KEEPS_FP32
from tokenrt.plugins.native import backbone, decoder, neck
from tokenrt.plugins.native.typed import Read, TypedGraph, Wired

# Each list takes what it can before the next begins, so larger ops come first.
PASSES = (
    (neck.tokenizers, decoder.level, decoder.class_map, backbone.stem),
    (
        neck.sibling_linears,
        neck.normalised_linear,
        neck.linear,
        backbone.convolution,
        backbone.max_pool,
        backbone.mean,
        backbone.quantise,
        decoder.enlarge,
    ),
)


def recognise(graph: TypedGraph) -> tuple[list[Wired], list[NodeProto]]:
    ops: list[Wired] = []
    nodes = list(graph.model.graph.node)
    # Ops hand each other FP16, which a graph that is partly FP32 for its range cannot afford.
    keeps_fp32 = any(each.key == KEEPS_FP32 for each in graph.model.metadata_props)
    for recognisers in () if keeps_fp32 else PASSES:
        for node in nodes:
            for recogniser in recognisers:
                if node.name not in graph.covered and (op := recogniser(graph, node)):
                    ops.append(op)
                    graph.covered.update(op.covers)
    widened = {}
    for node in nodes:
        if node.name in graph.fused and node.name not in graph.covered:
            graph.covered.add(node.name)
            reads = [graph.read(each) for each in node.input[: len(graph.fused[node.name].inputs)]]
            for at, read in enumerate(reads):
                if read.scale is not None:
                    widened[read.name] = backbone.dequantise(graph, read.name)
                    reads[at] = Read(read.name, read.name)
            ops.append(Wired(node.name, graph.fused[node.name], reads, node.output, [node.name]))
    ops += widened.values()
    makers = {name: at for at, op in enumerate(ops) for name in (*op.outputs, *op.parts)}
    place = {node.name: at for at, node in enumerate(nodes)}
    order = TopologicalSorter(
        {
            at: [makers[r.stored] for r in op.inputs if r.stored in makers]
            for at, op in enumerate(ops)
        }
    )
    order.prepare()
    ready: list[int] = []
    done = []
    while order.is_active():  # as near to the graph's own order as can be, which keeps lives short
        ready += order.get_ready()
        ready.remove(
            at := min(ready, key=lambda at: max((place[n] for n in ops[at].covers), default=0))
        )
        order.done(at)
        done.append(ops[at])
    return done, [n for n in nodes if n.name not in graph.covered and not graph.is_free(n)]
