"""ClassMap: upsampling and argmax of the logits, with the chosen class's probability."""

from dataclasses import replace

import triton
import triton.language as tl
from onnx import NodeProto

from tokenrt.bundle.fused import FusedNode, attributes
from tokenrt.bundle.launch_plan import Port
from tokenrt.plugins.kernels.elementwise import await_inputs
from tokenrt.plugins.planning import (
    ANY,
    FULL,
    Planner,
    Step,
    Tactic,
    View,
    call,
    power_of_two,
    tiles,
)
from tokenrt.plugins.standard.enlarge import zoom_of
from tokenrt.plugins.standard.graph import MatchedOp, TypedGraph, has_only

KIND = "ClassMap"
GOES_FIRST = True

CLASS_MAP_SHAPES = ((512, (0, 200)), (2048, (FULL[0], ANY[1])))  # (pixels per program, loads)


def recognise(graph: TypedGraph, node: NodeProto) -> MatchedOp | None:
    if node.op_type != "ArgMax" or not has_only(node, axis=1, keepdims=0, select_last_index=0):
        return None
    walk, source = graph.walk(node), node.input[0]
    if len(attributes(node)) < 2 or not walk.step("Cast") or walk.tensor != "mask":
        return None
    resize = graph.producer(source, "Resize")
    if resize and zoom_of(graph, resize) and len(graph.readers(resize.output[0])) == 1:
        source = resize.input[0]
        walk.covers.append(resize.name)
    if graph.read(source).scale is not None:
        return None
    op = graph.wire(KIND, walk, [source], {})
    return replace(op, node=replace(op.node, more_outputs=(Port(op.node.output.shape),)))


def plan(
    planner: Planner,
    node: FusedNode,
    inputs: list[View],
    mask: View,
    confidence: View | None = None,
) -> None:
    classes, height, width = node.inputs[0].shape
    zoom, cells = node.output.shape[0] // height, (height + 1) * (width + 1)
    spots = power_of_two(zoom * zoom)
    for wanted in dict.fromkeys((None, confidence)):
        tactics = []
        for pixels, loads in CLASS_MAP_SHAPES:
            rows = max(1, min(pixels // spots, pixels // 4))
            launch = call(
                "standard.class_map:class_map",
                (tiles(cells, rows), 1),
                {"logits": inputs[0], "mask": mask, "confidence": wanted},
                HEIGHT=height,
                WIDTH=width,
                CHANNELS=inputs[0].row,
                CLASSES=classes,
                ZOOM=zoom,
                SPOTS=spots,
                UNROLL=classes if classes <= 24 and zoom > 2 and not wanted else 1,
                ROWS=rows,
            )
            tactics.append(Tactic([launch], loads))
        only_if = (confidence, bool(wanted)) if confidence else None
        planner.steps.append(Step(cells, tactics, only_if))


@triton.jit
def class_map(
    logits: tl.tensor,  # (batch, HEIGHT, WIDTH, CHANNELS), of which the first CLASSES count
    mask: tl.tensor,  # (batch, ZOOM * HEIGHT, ZOOM * WIDTH), like `confidence`
    confidence: tl.tensor,  # the chosen class's probability, or None
    early: tl.tensor,
    SM: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    CLASSES: tl.constexpr,
    ZOOM: tl.constexpr,
    SPOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Argmax of the upsampled logits. A row is the ZOOM x ZOOM cell between four source pixels."""
    image, cells = tl.program_id(2), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    line, column, spot = cells // (WIDTH + 1), cells % (WIDTH + 1), tl.arange(0, SPOTS)[None, :]
    dy, dx = spot // ZOOM - ZOOM // 2, spot % ZOOM - ZOOM // 2
    down, across = (dy + 0.5) / ZOOM + 0.5, (dx + 0.5) / ZOOM + 0.5
    y0, y1 = tl.minimum(tl.maximum(line - 1, 0), HEIGHT - 1), tl.minimum(line, HEIGHT - 1)
    x0, x1 = tl.maximum(column - 1, 0), tl.minimum(column, WIDTH - 1)
    above, below = (image * HEIGHT + y0) * WIDTH, (image * HEIGHT + y1) * WIDTH
    best, total = (
        tl.full((ROWS, SPOTS), float("-inf"), tl.float32),
        tl.zeros((ROWS, SPOTS), tl.float32),
    )
    which = tl.zeros((ROWS, SPOTS), tl.int32)
    await_inputs(early, SM)
    for index in tl.range(CLASSES, loop_unroll_factor=UNROLL):
        a = tl.load(logits + (above + x0) * CHANNELS + index).to(tl.float32)
        b = tl.load(logits + (above + x1) * CHANNELS + index).to(tl.float32)
        c = tl.load(logits + (below + x0) * CHANNELS + index).to(tl.float32)
        d = tl.load(logits + (below + x1) * CHANNELS + index).to(tl.float32)
        upper, lower = a + (b - a) * across, c + (d - c) * across
        value = upper + (lower - upper) * down
        which, peak = tl.where(value > best, index, which), tl.maximum(value, best)
        if confidence is not None:
            total = total * tl.exp(best - peak) + tl.exp(value - peak)
        best = peak
    y, x = ZOOM * line + dy, ZOOM * column + dx
    inside = (y >= 0) & (y < ZOOM * HEIGHT) & (x >= 0) & (x < ZOOM * WIDTH) & (spot < ZOOM * ZOOM)
    places = (image * ZOOM * HEIGHT + y) * ZOOM * WIDTH + x
    tl.store(mask + places, which.to(mask.dtype.element_ty), inside)
    if confidence is not None:
        tl.store(confidence + places, (1 / total).to(tl.float16), inside)


RECOGNISERS = [recognise]
