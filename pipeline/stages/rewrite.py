"""Replaces the subgraphs that have plugins by fused nodes."""

import onnx

from tokenrt.graphs.canonical import broadcasts, layout, masks, simplify
from tokenrt.graphs.canonical.unread_tokens import drop_unread_tokens
from tokenrt.graphs.groups import close_graph, open_graph
from tokenrt.graphs.protos import infer_shapes
from tokenrt.pipeline.stages.check import check_images, check_same, input_size, run_logits
from tokenrt.plugins.fusion import Findings, fuse


def rewrite(exported: bytes) -> tuple[bytes, Findings]:
    graph = open_graph(exported).graph
    # Not on import: it can change how pixels reach the first layer, and so that layer's ranges.
    simplify(graph, (*broadcasts.RULES, *masks.RULES))
    drop_unread_tokens(graph)
    simplify(graph, layout.RULES)
    opened, findings = fuse(graph)
    infer_shapes(graph)
    with opened.rewiring():
        simplify(graph)
    rewritten = close_graph(opened).SerializeToString()
    images = check_images(input_size(onnx.load_from_string(exported)))
    check_same(rewritten, images, run_logits(exported, images), "The rewrite changed the graph")
    return rewritten, findings
