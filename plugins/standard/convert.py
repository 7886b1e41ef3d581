"""Convert: FP16 to INT8 or back, where the conversion cannot be fused into another op."""

from dataclasses import replace

import numpy as np
import triton
import triton.language as tl
from onnx import NodeProto

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.kernels.elementwise import as_stored, await_inputs, gain_and_shift
from tokenrt.plugins.planning import Planner, Step, Tactic, View, call, dividing, tiles
from tokenrt.plugins.standard.graph import MatchedOp, TypedGraph, Walk, input_scale

KIND = "Convert"


def recognise(graph: TypedGraph, node: NodeProto) -> MatchedOp | None:
    """A quantiser that needs its own launch, as when its input is also read in FP16."""
    if node.op_type not in ("Mul", "QuantizeLinear") or graph.constant(node.input[0]) is not None:
        return None
    walk = Walk(graph, node.input[0], [], only=node)
    shape = walk.port().shape
    if not shape or not all(shape):  # it has no channels, or its batch is not first
        return None
    to_int8 = walk.quantiser(with_shift=True)
    if to_int8 is None or to_int8.shape[1] % 32:
        return None
    return graph.wire(KIND, walk, node.input[:1], {}, to_int8)


def dequantise(graph: TypedGraph, name: str) -> MatchedOp:
    """For an op that takes only FP16, where the plan holds INT8."""
    op = graph.wire(KIND, Walk(graph, name, [f"{name}:fp16"]), [name], {})
    return replace(op, covers=[])


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    pair = node.constants.get("output.operand", np.outer([1, 0], np.ones(output.width)))
    operand = planner.constant((pair * [[input_scale(node, 0)], [1]]).astype(np.float32))
    columns = dividing(output.width, 64)
    arguments = {"source": inputs[0], "operand": operand, "out": output}
    sizes = {"TOKENS": output.rows, "WIDTH": output.width, "ROWS": 32, "COLUMNS": columns}
    grid = (tiles(output.rows, 32), output.width // columns)
    launch = call("standard.convert:convert", grid, arguments, **sizes)
    planner.steps.append(Step(1, [Tactic([launch])]))


@triton.jit
def convert(
    source: tl.tensor,  # (batch, TOKENS, WIDTH), like `out`
    operand: tl.tensor,
    out: tl.tensor,
    early: tl.tensor,
    SM: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`source * gain + shift`, from FP16 to INT8 or back."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gain, shift = gain_and_shift(operand, columns, WIDTH)
    await_inputs(early, SM)
    places = (tl.program_id(2) * TOKENS + rows) * WIDTH + columns[None, :]
    values = tl.load(source + places, rows < TOKENS, 0).to(tl.float32) * gain + shift
    tl.store(out + places, as_stored(values, out), rows < TOKENS)


RECOGNISERS = [recognise]
