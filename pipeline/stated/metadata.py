"""An ONNX file's own metadata: Ultralytics', ONNX's image keys, and plain `mean` and `std`."""

import ast
from pathlib import Path
from typing import Any

import numpy as np

from tokenrt.errors import TokenrtError
from tokenrt.pipeline.stated.facts import (
    ClassNames,
    Normalisation,
    Resizing,
    Stated,
    as_size,
    understanding,
)

NAMES_KEYS = ("names", "class_names", "labels", "classes")
# ONNX's Image.NominalPixelRange, as a mean and a deviation.
PIXEL_RANGES = {
    "nominalrange_0_255": (0, 1 / 255),
    "normalized_0_1": (0, 1),
    "normalized_1_1": (0.5, 0.5),
}


def from_metadata(metadata: dict[str, str], path: Path) -> Stated:
    texts = {key.lower(): text for key, text in metadata.items()}
    with understanding(path):
        listed = next(filter(_is_names, (_literal(texts.get(key)) for key in NAMES_KEYS)), None)
        names = ClassNames.of(listed, path)
        if texts.get("author") == "Ultralytics":
            return _from_ultralytics(texts, names, path)
        is_bgr = texts.get("image.bitmappixelformat", "").lower() == "bgr8"
        return Stated(_normalisation(texts, is_bgr, path), names=names, is_bgr=is_bgr or None)


def _from_ultralytics(texts: dict[str, str], names: ClassNames | None, path: Path) -> Stated:
    """Its models take RGB in 0 to 1, which its metadata does not say."""
    task, origin = texts.get("task"), f"Ultralytics' metadata in {path}"
    if task not in ("classify", "semantic"):
        raise TokenrtError(
            f"{path} is an Ultralytics `{task}` model. tokenrt runs classifiers and semantic "
            "segmenters."
        )
    size = as_size(_literal(texts["imgsz"])) if "imgsz" in texts else None
    if task == "semantic":
        resizing = Resizing(None, origin, "a letterbox")
    else:
        is_square = size is None or size[0] == size[1]
        resizing = Resizing.of("crop" if is_square else "stretch", 1, "bilinear", origin)
    return Stated(Normalisation.of(0, 1, origin), resizing, size, names)


def _normalisation(texts: dict[str, str], is_bgr: bool, path: Path) -> Normalisation | None:
    origin = f"the metadata in {path}"
    for prefix in ("", "image_", "standardization_"):
        mean, std = (_literal(texts.get(prefix + key)) for key in ("mean", "std"))
        # Larger values are for pixels in 0 to 255, and such models are as often BGR as RGB.
        if mean is not None and std is not None and np.abs(np.r_[mean, std]).max() <= 2:
            is_order_unclear = is_bgr and np.ptp(mean) + np.ptp(std) > 0
            return None if is_order_unclear else Normalisation.of(mean, std, origin)
    pixel_range = PIXEL_RANGES.get(texts.get("image.nominalpixelrange", "").lower())
    if pixel_range and texts.get("image.bitmappixelformat", "").lower() in ("rgb8", "bgr8"):
        return Normalisation.of(*pixel_range, origin)
    return None


def _is_names(value: Any) -> bool:
    if isinstance(value, dict):
        return all(str(key).isdecimal() and isinstance(value[key], str) for key in value)
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _literal(text: str | None) -> Any:
    """Exporters write Python's `str` of a value, or JSON. None if it is neither."""
    try:
        return ast.literal_eval(text or "")
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return None
