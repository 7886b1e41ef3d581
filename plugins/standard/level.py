"""Level: one level of VT-FPN's decoder, in one pass over its map."""

import numpy as np
import triton
import triton.language as tl
from onnx import NodeProto

from tokenrt.bundle.fused import FusedNode
from tokenrt.bundle.targets import ORIN
from tokenrt.plugins.kernels.elementwise import (
    ROUNDER,
    await_inputs,
    clamped_int8,
    gain_and_shift,
    widened,
)
from tokenrt.plugins.kernels.maps import SLOTS, token_shares
from tokenrt.plugins.planning import (
    ANY,
    BUSY,
    IDLE,
    LOADED,
    Planner,
    Step,
    Tactic,
    View,
    call,
    dividing,
    tiles,
)
from tokenrt.plugins.projector.plan import token_sizes
from tokenrt.plugins.standard.convolution import geometry
from tokenrt.plugins.standard.enlarge import enlarged, zoom_of
from tokenrt.plugins.standard.graph import MatchedOp, TypedGraph, input_scale, output_gain
from tokenrt.plugins.steps.layers import PackedLayer

KIND = "Level"
GOES_FIRST = True

LEVEL_WIDTHS = (32, 64, 128)
# (rows, loads, only_sm)
LEVEL_SHAPES = (
    (16, (IDLE[0], BUSY[1]), None),
    (32, BUSY, None),
    (64, LOADED, None),
    (128, (200, ANY[1]), ORIN),
)


def recognise(graph: TypedGraph, node: NodeProto) -> MatchedOp | None:
    """A projector and its FP16 lateral convolution, with the coarser level enlarged and added."""
    if node.op_type != "Projector" or node.name not in graph.fused or len(node.input) != 3:
        return None
    walk, inputs = graph.walk(node), list(node.input)
    conv = walk.step("Conv")
    if not conv or geometry(graph, conv) != (1, 1, 0):
        return None
    constants = graph.layer(conv, "lateral")
    if not constants or walk.port().shape[0] not in LEVEL_WIDTHS:
        return None
    if add := walk.peek("Add"):
        resize = graph.producer(walk.other_input(add), "Resize")
        if resize and zoom_of(graph, resize) == 2 and len(graph.readers(resize.output[0])) == 1:
            if graph.port(resize.output[0]) != walk.port():
                return None
            inputs.append(resize.input[0])
            walk.covers.append(resize.name)
            walk.take(add)
    relu = bool(walk.step("Relu"))
    return graph.wire(KIND, walk, inputs, constants, walk.quantiser(), relu=relu)


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    source, keys, values, *coarse = inputs
    depth, height, width = node.inputs[0].shape
    lateral, scale = PackedLayer.read(node, "lateral"), np.array([input_scale(node, 0)], np.float32)
    arguments = {
        "source": source,
        "step_size": planner.constant(scale) if source.dtype == "int8" else None,
        "keys": keys,
        "values": values,
        "lateral": planner.constant(lateral.weight),
        "affine": planner.constant(np.array([output_gain(node), lateral.bias], np.float32)),
        "coarse": coarse[0] if coarse else None,
        "out": output,
    }
    tactics = []
    for rows, loads, only_sm in LEVEL_SHAPES:
        decode = call(
            "standard.level:decode_level",
            (tiles(source.rows, rows), 1),
            arguments,
            4,
            3,
            **token_sizes(keys, values),
            HEIGHT=height,
            WIDTH=width,
            DEPTH=depth,
            N=output.width,
            RELU=bool(node.attributes["relu"]),
            ROWS=rows,
            STEP=dividing(depth, min(128, 8192 // output.width)),
        )
        tactics.append(Tactic([decode], loads, only_sm=only_sm))
    planner.steps.append(Step(source.rows, tactics))


@triton.jit
def decode_level(
    source: tl.tensor,  # (batch, HEIGHT * WIDTH, DEPTH): FP16, or INT8
    step_size: tl.tensor,  # the scale of an INT8 source, or None
    keys: tl.tensor,
    values: tl.tensor,
    lateral: tl.tensor,  # (N, DEPTH)
    affine: tl.tensor,  # (2, N): the gain that quantises the output, and the bias
    coarse: tl.tensor,  # (batch, HEIGHT * WIDTH / 4, N), or None
    out: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    TOKENS: tl.constexpr,
    KEY_IMAGE: tl.constexpr,
    KEY_ROW: tl.constexpr,
    VALUE_IMAGE: tl.constexpr,
    VALUE_ROW: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    N: tl.constexpr,
    RELU: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Projector, lateral convolution, the coarser level enlarged, and ReLU, in one pass.

    The convolution is linear, so it is applied to the map and to the tokens' values separately.
    The projector's full-width update of the map is never computed.
    """
    image, wanted = tl.program_id(2), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    pixels, columns = tl.minimum(wanted, HEIGHT * WIDTH - 1), tl.arange(0, N)
    rows, tokens = image * HEIGHT * WIDTH + pixels, tl.minimum(tl.arange(0, SLOTS), TOKENS - 1)
    sums, logits = tl.zeros((ROWS, N), tl.float32), tl.zeros((ROWS, SLOTS), tl.float32)
    updates = tl.zeros((SLOTS, N), tl.float32)
    if step_size is not None:
        scale = tl.load(step_size)
    await_inputs(early, SM)
    keys += image * KEY_IMAGE + tokens[None, :] * KEY_ROW
    values += image * VALUE_IMAGE + tokens[:, None] * VALUE_ROW
    for start in range(0, DEPTH, STEP):
        steps = start + tl.arange(0, STEP)
        x = widened(tl.load(source + rows * DEPTH + steps[None, :]), SM)
        weights = tl.load(lateral + columns[None, :] * DEPTH + steps[:, None])
        sums, logits = tl.dot(x, weights, sums), tl.dot(x, tl.load(keys + steps[:, None]), logits)
        updates = tl.dot(tl.load(values + steps[None, :]), weights, updates)
    if step_size is not None:
        sums, logits = sums * scale, logits * scale
    gain, bias = gain_and_shift(affine, columns, N)
    total = tl.dot(token_shares(logits, TOKENS), updates.to(tl.float16), sums + bias).to(tl.float16)
    if coarse is not None:
        coarse += image * (HEIGHT * WIDTH // 4) * N + columns[None, :]
        total += enlarged(coarse, pixels, HEIGHT // 2, WIDTH // 2, N, 2, tl.float16)
    if out.dtype.element_ty == tl.int8:
        total = clamped_int8(total.to(tl.float32) * gain + ROUNDER, 0 if RELU else -128, SM)
    elif RELU:
        total = tl.maximum(total, 0.0)
    tl.store(out + rows * N + columns[None, :], total, wanted < HEIGHT * WIDTH)


RECOGNISERS = [recognise]
