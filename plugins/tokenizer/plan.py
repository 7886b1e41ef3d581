"""The tokenizer in two launches, of which only the first touches the map."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from math import gcd

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.planning import (
    Constant,
    Planner,
    Step,
    Tactic,
    View,
    call,
    dividing,
    power_of_two,
    tiles,
)

MOST_SPANS = (128, 16)  # for a GPU of over 100 multiprocessors, and for one of 8
MOST_MAPS = 4
ROWS = 64


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    filters = planner.constant(node.constants["filters"]) if node.constants else inputs[1]
    tokenize(planner, inputs[:1], filters, output)


def tokenize(planner: Planner, maps: Sequence[View], filters: View, output: View) -> None:
    """`filters` has all maps' channels. Each map's tokens go in its own rows and columns."""
    tokens, channels = output.rows // len(maps), [each.width for each in maps]
    partial_rows = [min(MOST_SPANS[0], tiles(each.rows, ROWS)) * tokens for each in maps]
    pooled = _ends(rows * width for rows, width in zip(partial_rows, channels, strict=True))
    moments = _ends(2 * rows for rows in partial_rows)
    partial = {
        "pooled": planner.scratch(1, pooled[-1], "float32"),
        "moments": planner.scratch(1, moments[-1], "float32"),
    }
    sizes: dict[str, Constant] = {"MAPS": len(maps), "TOKENS": tokens}
    sizes |= {"CHANNEL_ENDS": _ends(channels), "POOLED_ENDS": pooled, "MOMENT_ENDS": moments}
    columns = tuple(dividing(each, 256) for each in channels)
    step, is_shared = dividing(gcd(*channels), 64), filters.buffer.space == "constants"
    given = {f"map{at}": maps[at] if at < len(maps) else None for at in range(MOST_MAPS)}
    tactics = []
    for most in MOST_SPANS:
        span = tuple(tiles(each.rows, most * ROWS) * ROWS for each in maps)
        spans = tuple(tiles(each.rows, length) for each, length in zip(maps, span, strict=True))
        programs = _ends(n * c // tile for n, c, tile in zip(spans, channels, columns, strict=True))
        pool = call(
            "tokenizer.kernels:pool_spans",
            (programs[-1], 1),
            {**given, "filters": filters, **partial},
            warps=4,
            stages=2,
            **sizes,
            PROGRAM_ENDS=programs,
            POSITIONS=tuple(each.rows for each in maps),
            SPAN=span,
            COLUMNS=columns,
            FILTER_IMAGE=0 if is_shared else filters.image,
            FILTER_ROW=sum(channels) if is_shared else filters.row,
            ROWS=ROWS,
            STEP=step,
        )
        merge = call(
            "tokenizer.kernels:merge_spans",
            (output.width // step, tokens),
            {**partial, "output": output},
            warps=4,
            stages=2,
            **sizes,
            SPANS=spans,
            PADDED_SPANS=tuple(map(power_of_two, spans)),
            WIDTH=output.width,
            COLUMNS=step,
        )
        tactics.append(Tactic([pool, merge]))
    planner.steps.append(Step(maps[0].rows, tactics))


def _ends(lengths: Iterable[int]) -> tuple[int, ...]:
    return tuple(accumulate(lengths, initial=0))
