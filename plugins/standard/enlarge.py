"""Enlarge: bilinear upsampling by a whole factor."""

import triton
import triton.language as tl
from onnx import NodeProto

from tokenrt.bundle.fused import FusedNode, attributes
from tokenrt.plugins.kernels.elementwise import await_inputs
from tokenrt.plugins.planning import Planner, Step, Tactic, View, call, dividing, tiles
from tokenrt.plugins.standard.graph import MatchedOp, TypedGraph, has_only

KIND = "Enlarge"

LARGEST_ZOOM = 32


def recognise(graph: TypedGraph, node: NodeProto) -> MatchedOp | None:
    if not zoom_of(graph, node) or graph.port(node.input[0]).shape[0] % 32:
        return None
    return graph.wire(KIND, graph.walk(node), node.input[:1], {})


def zoom_of(graph: TypedGraph, node: NodeProto | None) -> int | None:
    """A bilinear Resize's factor, if it is one integer for both axes, with half-pixel centres."""
    if not node or node.op_type != "Resize" or attributes(node).get("mode") != b"linear":
        return None
    centring = attributes(node).get("coordinate_transformation_mode", b"half_pixel")
    any_value = ("mode", "coordinate_transformation_mode", "cubic_coeff_a", "nearest_mode")
    allowed = dict.fromkeys((*any_value, "extrapolation_value"))
    is_plain = has_only(node, antialias=0, exclude_outside=0, **allowed)
    scales = graph.constant(node.input[2]) if len(node.input) == 3 else None
    if scales is None or not is_plain or centring not in (b"half_pixel", b"pytorch_half_pixel"):
        return None
    zoom = int(scales[-1])
    is_fp16 = graph.read(node.input[0]).scale is None
    is_uniform = scales.tolist() == [1, 1, zoom, zoom]
    return zoom if is_fp16 and is_uniform and 1 < zoom <= LARGEST_ZOOM else None


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    channels, height, width = node.inputs[0].shape
    columns, zoom = dividing(channels, 64), node.output.shape[1] // height
    sizes = {"HEIGHT": height, "WIDTH": width, "CHANNELS": channels, "ZOOM": zoom}
    grid = (tiles(output.rows, 32), channels // columns)
    arguments = {"source": inputs[0], "out": output}
    launch = call("standard.enlarge:enlarge", grid, arguments, **sizes, ROWS=32, COLUMNS=columns)
    planner.steps.append(Step(1, [Tactic([launch])]))


@triton.jit
def between(
    index: tl.tensor, ZOOM: tl.constexpr, LENGTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Bilinear upsampling along one axis: the two source indices, and the second one's weight."""
    place = tl.maximum((index + 0.5) / ZOOM - 0.5, 0.0)
    first = place.to(tl.int32)
    return first, tl.minimum(first + 1, LENGTH - 1), place - first


@triton.jit
def enlarged(
    coarse: tl.tensor,  # (1, COLUMNS) pointers into one image's (HEIGHT, WIDTH, CHANNELS)
    pixels: tl.tensor,  # (ROWS, 1) pixel indices in the upsampled map
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ZOOM: tl.constexpr,
    TYPE: tl.constexpr,  # the type to interpolate in
) -> tl.tensor:
    y0, y1, down = between(pixels // (ZOOM * WIDTH), ZOOM, HEIGHT)
    x0, x1, across = between(pixels % (ZOOM * WIDTH), ZOOM, WIDTH)
    a, b = (
        tl.load(coarse + (y0 * WIDTH + x0) * CHANNELS),
        tl.load(coarse + (y0 * WIDTH + x1) * CHANNELS),
    )
    c, d = (
        tl.load(coarse + (y1 * WIDTH + x0) * CHANNELS),
        tl.load(coarse + (y1 * WIDTH + x1) * CHANNELS),
    )
    across, down = across.to(TYPE), down.to(TYPE)
    upper, lower = a + (b.to(TYPE) - a) * across, c + (d.to(TYPE) - c) * across
    return (upper + (lower - upper) * down).to(tl.float16)


@triton.jit
def enlarge(
    source: tl.tensor,
    out: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ZOOM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    PIXELS: tl.constexpr = HEIGHT * WIDTH * ZOOM * ZOOM
    image, wanted = tl.program_id(2), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    await_inputs(early, SM)
    source += image * HEIGHT * WIDTH * CHANNELS + columns
    values = enlarged(
        source, tl.minimum(wanted, PIXELS - 1), HEIGHT, WIDTH, CHANNELS, ZOOM, tl.float32
    )
    tl.store(out + (image * PIXELS + wanted) * CHANNELS + columns, values, wanted < PIXELS)


RECOGNISERS = [recognise]
