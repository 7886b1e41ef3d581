"""Convolutions and linear layers as steps, each with its choice of tactics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tokenrt.bundle.targets import ORIN
from tokenrt.plugins.planning import ANY, IDLE, Loads, Planner, Step, Tactic, View
from tokenrt.plugins.steps import jetson
from tokenrt.plugins.steps.layers import PackedLayer
from tokenrt.plugins.steps.norms import normalise
from tokenrt.plugins.steps.product import Epilogue, Product, Windows
from tokenrt.plugins.steps.tiles import LARGE_TILES, SMALL_TILES, Tile

FEW_ROWS = 16  # for each image. Steps this small, as on class tokens, are not worth tuning.


def convolution(
    planner: Planner,
    layer: PackedLayer,
    source: View,
    out: View,
    windows: Windows,
    shapes: Sequence[Tile],
    epilogue: Epilogue,
) -> None:
    product = Product(planner, layer, out, epilogue)
    shapes = [*shapes, *jetson.product_tiles(product, source)]
    tactics = [product.looped(source, each, windows) for each in shapes]
    planner.steps.append(Step(out.rows, [*tactics, *jetson.sliding(product, source, windows)]))


def linear(
    planner: Planner,
    layer: PackedLayer,
    source: View,
    out: View,
    epilogue: Epilogue,
    single_tactic: bool = False,
) -> None:
    """`source` must be the layer's operand. Set `single_tactic` if it is too small to tune."""
    tactics = linear_tactics(Product(planner, layer, out, epilogue), source, single_tactic)
    planner.steps.append(Step(out.rows, tactics))


def linear_tactics(product: Product, source: View, single_tactic: bool = False) -> list[Tactic]:
    once = [Tactic([product.at_once(source, 32)], IDLE)] if product.fits_at_once else []
    deep = product.looped(source, SMALL_TILES[1])
    if single_tactic or product.out.rows <= FEW_ROWS:
        streaming = [product.looped(source, each) for each in jetson.streaming_tiles(product)]
        return [Tactic((once or [deep])[0].calls), *streaming]
    if not once or product.depth > 768:
        once.append(deep)
    shapes = [*LARGE_TILES, *jetson.product_tiles(product, source)]
    return [*once, *(product.looped(source, each) for each in shapes)]


def normalised_linear(
    planner: Planner,
    layer: PackedLayer,
    source: View,
    out: View,
    epsilon: float,
    epilogue: Epilogue,
    single_tactic: bool = False,
) -> None:
    """A LayerNorm and then the layer. The norm's gain and shift must be folded into `layer`."""
    product, norm = Product(planner, layer, out, epilogue), planner.constant(layer.operand)
    operand = planner.scratch(source.rows, source.width, layer.dtype)

    def separate(tile: Tile) -> Tactic:
        first = normalise(source, norm, operand, epsilon, tile.loads == IDLE, tile.only_sm == ORIN)
        second = product.looped(operand, tile)
        return replace(second, calls=[first, *second.calls])

    def fused(columns: int, loads: Loads) -> Tactic:
        return Tactic([product.at_once(source, columns, norm, epsilon)], loads)

    # When fused, every tile of columns repeats the LayerNorm, which costs too much on wide rows.
    if single_tactic or out.rows <= FEW_ROWS:
        if source.width <= 768:
            tactics = [fused(32, ANY)]
        else:
            tactics = [Tactic(separate(SMALL_TILES[1]).calls)]
        tactics += map(separate, jetson.streaming_tiles(product))
    else:
        if source.width <= 256:
            tactics = [fused(64, IDLE), fused(128, IDLE)]
        else:
            tactics = list(map(separate, SMALL_TILES))
        tactics += map(separate, (*LARGE_TILES, *jetson.product_tiles(product, operand)))
        tactics += jetson.by_rows(product, source, norm, epsilon)
    planner.steps.append(Step(out.rows, tactics))


def normalised_linears(
    planner: Planner,
    layers: Mapping[str, PackedLayer],
    source: Callable[[list[str]], View],
    epsilon: float,
    single_tactic: bool = False,
) -> dict[str, View]:
    """Each layer's output. Layers with the same operand are one product on `source(roles)`."""
    pending, outputs = dict(layers), dict[str, View]()
    while pending:
        first = next(iter(pending.values()))
        roles = [role for role, each in pending.items() if each.has_operand_of(first)]
        layer, rows = PackedLayer.stacked([pending.pop(role) for role in roles]), source(roles)
        out = planner.scratch(rows.rows, layer.outputs)
        normalised_linear(planner, layer, rows, out, epsilon, Epilogue(), single_tactic)
        for at, role in enumerate(roles):
            outputs[role] = out.columns(at * first.outputs, first.outputs)
    return outputs
