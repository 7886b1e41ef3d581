"""Mean: the average over a map's pixels, or over tokens."""

import triton
import triton.language as tl
from onnx import NodeProto

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.kernels.elementwise import as_stored, await_inputs
from tokenrt.plugins.planning import Planner, Step, Tactic, View, call, dividing, power_of_two
from tokenrt.plugins.standard.graph import MatchedOp, TypedGraph

KIND = "Mean"


def recognise(graph: TypedGraph, node: NodeProto) -> MatchedOp | None:
    """Matches only a mean whose result is (batch, channels), after any Reshape."""
    is_mean = node.op_type in ("GlobalAveragePool", "ReduceMean")
    if not is_mean or graph.read(node.input[0]).scale is not None:
        return None
    walk, shape = graph.walk(node), graph.port(node.input[0]).shape
    if node.op_type == "ReduceMean":
        axes = graph.constant(node.input[1]) if len(node.input) > 1 else None
        if axes is None or sorted(axes % (len(shape) + 1)) != ([2, 3] if len(shape) == 3 else [1]):
            return None
    walk.step("Reshape")
    channels = shape[0] if len(shape) == 3 else shape[-1]
    if len(shape) not in (2, 3) or walk.port().shape != (channels,) or channels % 32:
        return None
    return graph.wire(KIND, walk, node.input[:1], {})


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    average_rows(planner, inputs[0], output)


def average_rows(planner: Planner, x: View, out: View, operand: View | None = None) -> None:
    """`operand` is a gain and a shift that are applied to the mean."""
    columns = dividing(out.width, 64)
    sizes = {"TOKENS": x.rows, "WIDTH": x.width, "ROWS": min(64, power_of_two(x.rows))}
    grid, arguments = (x.width // columns, 1), {"source": x, "operand": operand, "out": out}
    launch = call("standard.mean:average", grid, arguments, **sizes, IMAGE=x.image, COLUMNS=columns)
    planner.steps.append(Step(1, [Tactic([launch])]))


@triton.jit
def average(
    source: tl.tensor,  # (batch, TOKENS, WIDTH)
    operand: tl.tensor,  # (2, WIDTH), or None
    out: tl.tensor,  # (batch, WIDTH)
    early: tl.tensor,
    SM: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    IMAGE: tl.constexpr,  # elements from one image of the source to the next
    COLUMNS: tl.constexpr,
) -> None:
    image, columns = tl.program_id(2), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    await_inputs(early, SM)
    for first in range(0, TOKENS, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        places = source + image * IMAGE + rows * WIDTH + columns[None, :]
        total += tl.load(places, rows < TOKENS, 0.0).to(tl.float32)
    mean = tl.sum(total, 0) / TOKENS
    if operand is not None:
        mean = mean * tl.load(operand + columns) + tl.load(operand + WIDTH + columns)
    tl.store(out + image * WIDTH + columns, as_stored(mean, out))


RECOGNISERS = [recognise]
