"""The kernels that resize and tint frames, as they are compiled into a bundle."""

from tokenrt.cuda.frames import tables
from tokenrt.plugins.planning import Kernel

_MODULE, _WORDS = "tokenrt.plugins.kernels.frames", "*int32"
_RESIZE = Kernel(
    _MODULE,
    "resize",
    {"source": _WORDS, "table": _WORDS, "out": "*uint8"},
    {"HEADER": tables.HEADER, "BITS": tables.WEIGHT_BITS, "PIXELS": tables.RESIZED_PIXELS},
    warps=4,
    stages=1,
)
_TINT = Kernel(
    _MODULE,
    "tint",
    {
        "frame": _WORDS,
        "table": _WORDS,
        "classes": "*uint8",
        "confidence": "*float16",
        "paint": _WORDS,
        "out": _WORDS,
    },
    {"HEADER": tables.HEADER, "WORDS": tables.TINTED_WORDS, "LINES": tables.TINTED_LINES},
    warps=4,
    stages=1,
)


def frame_kernels(gives_masks: bool) -> dict[str, Kernel]:
    """The kernels by name. Only a model that outputs masks needs `tint`."""
    return {"resize": _RESIZE, "tint": _TINT} if gives_masks else {"resize": _RESIZE}
