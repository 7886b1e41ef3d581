"""Convolutions and linear layers as steps, with the tactics that they are offered in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tokenrt.bundle.targets import ORIN
from tokenrt.plugins.planning import ANY, IDLE, Loads, Planner, Step, Tactic, View
from tokenrt.plugins.steps import jetson
from tokenrt.plugins.steps.layers import PackedLayer
from tokenrt.plugins.steps.norms import normalise
from tokenrt.plugins.steps.product import Epilogue, Product, Windows
from tokenrt.plugins.steps.tiles import LARGE_TILES, SMALL_TILES, Tile

FEW_ROWS = 16  # an image's: class tokens, whose steps are too short to be worth a choice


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
    """`source` is the layer's operand already. `single_tactic` rows are not worth a choice."""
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
    """A LayerNorm, whose gain and shift are the layer's own, and then the layer."""
    product, norm = Product(planner, layer, out, epilogue), planner.constant(layer.operand)
    operand = planner.scratch(source.rows, source.width, layer.dtype)

    def apart(tile: Tile) -> Tactic:
        first = normalise(source, norm, operand, epsilon, tile.loads == IDLE, tile.only_sm == ORIN)
        second = product.looped(operand, tile)
        return replace(second, calls=[first, *second.calls])

    def together(columns: int, loads: Loads) -> Tactic:
        return Tactic([product.at_once(source, columns, norm, epsilon)], loads)

    # Together, each tile of columns computes the LayerNorm again, which wide rows do not repay.
    if single_tactic or out.rows <= FEW_ROWS:
        tactics = [
            together(32, ANY) if source.width <= 768 else Tactic(apart(SMALL_TILES[1]).calls)
        ]
        tactics += map(apart, jetson.streaming_tiles(product))
    else:
        if source.width <= 256:
            tactics = [together(64, IDLE), together(128, IDLE)]
        else:
            tactics = list(map(apart, SMALL_TILES))
        tactics += map(apart, (*LARGE_TILES, *jetson.product_tiles(product, operand)))
        tactics += jetson.by_rows(product, source, norm, epsilon)
    planner.steps.append(Step(out.rows, tactics))


def normalised_linears(
    planner: Planner,
    layers: Mapping[str, PackedLayer],
    source: Callable[[list[str]], View],
    epsilon: float,
    single_tactic: bool = False,
) -> dict[str, View]:
    """Each layer's output. Those that have the same operand are one product, on `source(them)`."""
    waiting, made = dict(layers), dict[str, View]()
    while waiting:
        first = next(iter(waiting.values()))
        roles = [role for role, each in waiting.items() if each.has_operand_of(first)]
        layer, rows = PackedLayer.stacked([waiting.pop(role) for role in roles]), source(roles)
        out = planner.scratch(rows.rows, layer.outputs)
        normalised_linear(planner, layer, rows, out, epsilon, Epilogue(), single_tactic)
        made |= {
            role: out.columns(at * first.outputs, first.outputs) for at, role in enumerate(roles)
        }
    return made
