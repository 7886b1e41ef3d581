"""Extra tactics for Jetsons. The device times them alongside the tactics chosen on an H100."""

from tokenrt.bundle.targets import ORIN
from tokenrt.plugins.planning import Tactic, View, call, tiles
from tokenrt.plugins.steps import orin_shapes
from tokenrt.plugins.steps.norms import halves
from tokenrt.plugins.steps.product import Product, Windows
from tokenrt.plugins.steps.tiles import TENSOR_MEMORY_TILES, Tile
from tokenrt.types import Size


def product_tiles(product: Product, source: View) -> list[Tile]:
    """The extra tiles for an Orin and, at INT8, for a Thor."""
    rows, row_bytes = product.out.rows * product.batch, product.depth * product.operand_bytes
    source_bytes = source.rows * source.width * product.batch * product.operand_bytes
    fitted = orin_shapes.product_tiles(rows, product.padded, row_bytes, source_bytes)
    return [*fitted, *TENSOR_MEMORY_TILES] if product.layer.dtype == "int8" else fitted


def streaming_tiles(product: Product) -> list[Tile]:
    """For an Orin, if a layer has few rows and so many weights that DRAM sets its time."""
    weight_bytes = product.padded * product.depth * product.operand_bytes
    return orin_shapes.streaming_tiles(product.out.rows * product.batch, weight_bytes)


def sliding(product: Product, source: View, windows: Windows) -> list[Tactic]:
    """For an Orin, if this is a 3x3 convolution whose weights fit in registers."""
    size, pixel_bytes = (windows.height, windows.width), source.width * product.operand_bytes
    is_plain = product.layer.weight.shape[1:3] == (3, 3) and windows.stride == windows.pad == 1
    strip = orin_shapes.sliding_strip(size, pixel_bytes, product.out.row, product.batch)
    if not (is_plain and strip):
        return []
    strips = tiles(windows.width, strip.across) * tiles(windows.height, strip.lines)
    names = ("weight", "scale", "bias", "residual", "residual_gain", "out")
    slide = call(
        "kernels.sliding:slide",
        (product.padded // strip.columns, strips),
        {"source": source, **{name: product.arguments[name] for name in names}},
        strip.warps,
        strip.stages,
        HEIGHT=windows.height,
        WIDTH=windows.width,
        CHANNELS=source.width,
        N=product.padded,
        RELU=product.constants["RELU"],
        ACROSS=strip.across,
        LINES=strip.lines,
        COLUMNS=strip.columns,
    )
    return [Tactic([slide.compiled_with(holds_operands=True)], only_sm=ORIN)]


def by_rows(product: Product, source: View, norm: View, epsilon: float) -> list[Tactic]:
    """For an Orin, a LayerNorm and the layer in one launch, if the rows fit in registers."""
    rows, row_bytes = product.out.rows * product.batch, product.depth * product.operand_bytes
    band = orin_shapes.row_band(rows, product.padded, row_bytes)
    if not band:
        return []
    names = ("weight", "scale", "bias", "operand", "out", "batch")
    sizes = {name: each for name, each in product.constants.items() if name != "RESIDUAL_IMAGE"}
    project = call(
        "kernels.product:project_rows",
        (product.padded // band.span, product.out.rows),
        {"source": source, "norm": norm, **{name: product.arguments[name] for name in names}},
        8,
        3,
        **sizes,
        **halves(product.depth),
        SOURCE_IMAGE=source.image,
        EPSILON=epsilon,
        ROWS=band.rows,
        SPAN=band.span,
        COLUMNS=band.columns,
    )
    return [Tactic([project.compiled_with(holds_operands=True)], only_sm=ORIN)]


def pooled_stem(product: Product, blocks: View, size: Size, out: View) -> list[Tactic]:
    """For an Orin, whose cache cannot hold the map between the convolution and the pooling."""
    height, width = size[0] // 2, size[1] // 2
    constants = {name: product.arguments[name] for name in ("weight", "scale", "bias")}
    is_int8 = product.layer.dtype == "int8"
    strip = orin_shapes.stem_strip((height, width), out.width, product.batch, is_int8)
    fused = call(
        "kernels.stem:convolve_and_pool",
        (out.width // strip.columns, tiles(width, strip.across - 1) * tiles(height, strip.lines)),
        {"source": blocks, **constants, "out": out},
        strip.warps,
        strip.stages,
        HEIGHT=size[0],
        WIDTH=size[1],
        N=out.width,
        RELU=product.constants["RELU"],
        ACROSS=strip.across,
        LINES=strip.lines,
        COLUMNS=strip.columns,
    )
    return [Tactic([fused], only_sm=ORIN)]
