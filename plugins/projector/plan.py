"""The projector in one launch."""

from tokenrt.bundle.fused import FusedNode
from tokenrt.plugins.planning import Planner, Step, Tactic, View, call, dividing, tiles

SHAPES = ((64, 64), (16, 256))  # positions and channels at a time: for large maps, and deep ones


def token_sizes(keys: View, values: View) -> dict[str, int]:
    distances = {"KEY_IMAGE": keys.image, "KEY_ROW": keys.row}
    return {"TOKENS": keys.rows, **distances, "VALUE_IMAGE": values.image, "VALUE_ROW": values.row}


def plan(planner: Planner, node: FusedNode, inputs: list[View], output: View) -> None:
    features, keys, values, *bias = inputs
    arguments = {"features": features, "keys": keys, "values": values}
    calls = [
        call(
            "projector.kernels:project_tokens",
            (tiles(features.rows, rows), 1),
            {**arguments, "bias": next(iter(bias), None), "output": output},
            POSITIONS=features.rows,
            CHANNELS=features.width,
            **token_sizes(keys, values),
            ROWS=rows,
            STEP=dividing(features.width, step),
        )
        for rows, step in SHAPES
    ]
    planner.steps.append(Step(features.rows, [Tactic([each]) for each in calls]))
