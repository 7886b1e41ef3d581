"""Logits: a segmenter's channel-last FP16 logits, as the graph's FP32 output."""

from dataclasses import replace

import triton
import triton.language as tl

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.kernels.elementwise import as_stored, await_inputs
from tokenrt.plugins.planning import Planner, Step, Tactic, View, call, tiles
from tokenrt.plugins.standard.graph import MatchedOp, Recogniser, TypedGraph, Walk

KIND = "Logits"


def logits(graph: TypedGraph) -> MatchedOp:
    """The op that converts the logits to the graph's output format: FP32, channels first."""
    op = graph.wire(KIND, Walk(graph, "logits", ["logits"]), ["logits"], {})
    output = replace(op.node.output, dtype="float32")
    return replace(op, node=replace(op.node, output=output), covers=[])


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    (x,) = inputs
    grid, arguments = (tiles(x.rows, 128), x.row // 8), {"source": x, "out": output}
    sizes = {"PIXELS": x.rows, "CHANNELS": x.row, "CLASSES": x.width, "ROWS": 128}
    launch = call("standard.logits:channels_first", grid, arguments, **sizes)
    only_if = (output, True) if node.attributes.get("optional") else None
    planner.steps.append(Step(x.rows, [Tactic([launch])], only_if))


@triton.jit
def channels_first(
    source: tl.tensor,  # (batch, PIXELS, CHANNELS)
    out: tl.tensor,  # (batch, CLASSES, PIXELS)
    early: tl.tensor,
    SM: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    image, pixels = tl.program_id(2), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    classes = tl.program_id(1) * 8 + tl.arange(0, 8)[None, :]
    await_inputs(early, SM)
    values = tl.load(source + (image * PIXELS + pixels) * CHANNELS + classes, pixels < PIXELS)
    places = out + (image * CLASSES + classes) * PIXELS + pixels
    tl.store(places, as_stored(values.to(tl.float32), out), (pixels < PIXELS) & (classes < CLASSES))


RECOGNISERS: list[Recogniser] = []
