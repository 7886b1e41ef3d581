"""Calls of the LayerNorm kernels."""

from tokenrt.plugins.planning import BATCH, Call, Constant, View, call, power_of_two

NARROWEST_TILE = 32  # for an INT8 product


def halves(width: int) -> dict[str, int]:
    """The widths of the two tiles that hold a row."""
    first = max(NARROWEST_TILE, power_of_two(width) // 2)
    return {"FIRST": first, "SECOND": power_of_two(max(NARROWEST_TILE, width - first))}


def normalise(
    source: View, norm: View, out: View, epsilon: float, idle: bool, for_orin: bool = False
) -> Call:
    if source.width > 1024:
        rows, warps = 1, 8
    elif for_orin:  # at least four rows for each warp, to amortise loading the gains
        rows, warps = (4 if source.width > 256 else 8), 1
    elif source.width > 256:
        rows, warps = (2, 2) if idle else (4, 4)
    else:
        rows, warps = (4, 4) if idle else (8, 4)
    return call(
        "kernels.norm:normalise",
        (1, source.rows),
        {"source": source, "norm": norm, "out": out, "batch": BATCH},
        warps,
        TOKENS=source.rows,
        SOURCE_IMAGE=source.image,
        WIDTH=source.width,
        EPSILON=epsilon,
        ROWS=rows,
        **halves(source.width),
    )


def class_token_parameters(
    token: View,
    norm: View | None,
    epsilon: float,
    passed: View | None = None,
    position: View | None = None,
    kept: View | None = None,
) -> tuple[dict[str, View | None], dict[str, Constant]]:
    """The arguments and constants of `pass_class_token`, alone or inside another kernel."""
    arguments = {"token": token, "token_norm": norm, "passed": passed}
    return arguments | {"position": position, "kept": kept}, {
        "TOKEN_IMAGE": token.image,
        "KEPT_IMAGE": kept.image if kept else 0,
        "WIDTH": token.width,
        "PADDED_WIDTH": power_of_two(token.width),
        "EPSILON": epsilon,
    }
