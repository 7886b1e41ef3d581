"""Hugging Face transformers' `preprocessor_config.json` and `config.json`.

What a key means, and its default, depends on the image processor's class.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

from tokenrt.pipeline.stated.facts import (
    ClassNames,
    Normalisation,
    Resizing,
    Stated,
    as_size,
    read_config,
    understanding,
)
from tokenrt.preprocess import IMAGENET_MEAN, IMAGENET_STD
from tokenrt.types import Size

Settings = dict[str, Any]

FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
_HALF = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
_SQUARE, _SHORT_SIDE = {"default_to_square": True}, {"default_to_square": False}
_CROPS = {"do_center_crop": True, "crop_size": 224}
# Each class's defaults, but for those that differ between transformers 4 and 5.
DEFAULTS: dict[str, Settings] = {
    "ViT": _HALF | _SQUARE | {"size": 224, "resample": 2, "do_center_crop": False},
    "DeiT": _HALF | _SQUARE | _CROPS | {"size": 256, "resample": 3},
    "Beit": _HALF | _SQUARE | {"resample": 3},
    "Bit": _SHORT_SIDE | _CROPS | {"size": 224, "resample": 3},
    "CLIP": _SHORT_SIDE | _CROPS | {"size": 224, "resample": 3},
    "Siglip": _HALF | {"resample": 3, "do_center_crop": False},
    "ConvNext": _HALF | _SHORT_SIDE | {"size": 384, "crop_pct": 0.875},
    "PoolFormer": _IMAGENET | _SHORT_SIDE | _CROPS | {"size": 224, "resample": 3, "crop_pct": 0.9},
    "Levit": _IMAGENET | _SHORT_SIDE | _CROPS | {"size": 224, "resample": 3},
    "MobileNetV1": _HALF | _SHORT_SIDE | _CROPS | {"size": 256, "resample": 2},
    "MobileNetV2": _HALF | _SHORT_SIDE | _CROPS | {"size": 256, "resample": 2},
    "MobileViT": _SHORT_SIDE | _CROPS | {"crop_size": 256, "do_flip_channel_order": True},
    "EfficientNet": _HALF | _SQUARE | {"do_center_crop": False, "include_top": True},
    "Segformer": _IMAGENET | _SQUARE | {"size": 512, "resample": 2, "do_center_crop": False},
    "DPT": _HALF | _SQUARE | {"size": 384, "resample": 3, "do_center_crop": False},
}
# For older files, which do not name their processor.
BY_MODEL_TYPE = {
    **{kind.lower(): kind for kind in DEFAULTS},
    **dict.fromkeys(("swin", "swinv2"), "ViT"),
    **dict.fromkeys(("resnet", "regnet", "cvt", "convnextv2"), "ConvNext"),
    "dinov2": "Bit",
    "upernet": "Segformer",
}


def from_transformers(folder: Path) -> Stated:
    model = read_config(folder / "config.json")
    with understanding(folder / "config.json"):
        of_model = Stated(
            names=ClassNames.of(model.get("id2label"), folder / "config.json"),
            is_multi_label=model.get("problem_type") == "multi_label_classification" or None,
        )
    given = read_config(path := folder / "processor_config.json").get("image_processor")
    if not (given := given or read_config(path := folder / "preprocessor_config.json")):
        return of_model
    with understanding(path):
        name = given.get("image_processor_type") or given.get("feature_extractor_type", "")
        kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", name)
        kind = kind or BY_MODEL_TYPE.get(model.get("model_type", "").replace("_", ""), "")
        settings = DEFAULTS.get(kind, {}) | given
        resizing, size = _resizing(kind, settings, path)
        is_bgr = settings.get("do_flip_channel_order")
        of_input = Stated(_normalisation(kind, settings, path), resizing, size, is_bgr=is_bgr)
        return of_input.or_else(of_model)


def _normalisation(kind: str, settings: Settings, path: Path) -> Normalisation | None:
    mean, std = np.zeros(3), np.ones(3)
    if settings.get("do_normalize", True) and kind != "MobileViT":
        if "image_mean" not in settings or "image_std" not in settings:
            return None
        mean, std = mean + settings["image_mean"], std * settings["image_std"]
    if settings.get("include_top"):  # EfficientNet's processor then divides a second time
        std = std * settings["image_std"]
    # The processor normalises `pixels * scale - offset`, where pixels are in 0 to 1.
    is_rescaled = settings.get("do_rescale", True)
    scale = 255 * settings.get("rescale_factor", 1 / 255) if is_rescaled else 255
    offset = 1 if is_rescaled and settings.get("rescale_offset") else 0
    return Normalisation.of((mean + offset) / scale, std / scale, path)


def _resizing(kind: str, settings: Settings, path: Path) -> tuple[Resizing | None, Size | None]:
    """The processor's resize and its output size. Both are None if it does not resize."""
    if not settings.get("do_resize", True):
        return None, None
    unknown = Resizing(None, str(path), "a resize whose steps it does not all state"), None
    resized = _resized_to(kind, settings)
    if resized is None or "resample" not in settings:
        return unknown
    if settings.get("keep_aspect_ratio") or settings.get("do_pad"):
        return Resizing(None, str(path), "a resize that keeps the frame's shape"), None
    size = _cropped_to(kind, settings, resized)
    if size is None:
        return unknown
    interpolation = FILTERS[settings["resample"]]
    if isinstance(resized, int):
        return Resizing.of("crop", min(size) / resized, interpolation, path), size
    return Resizing.of("stretch", size[0] / resized[0], interpolation, path), size


def _resized_to(kind: str, settings: Settings) -> int | Size | None:
    """The short side, or both sides."""
    size = settings.get("size")
    if isinstance(size, int):
        if "default_to_square" not in settings:
            return None
        size = (size, size) if settings["default_to_square"] else {"shortest_edge": size}
    if not (isinstance(size, dict) and set(size) == {"shortest_edge"}):
        sides = _sides(size)
        is_square = sides and sides[0] == sides[1]
        if not (kind == "PoolFormer" and sides and is_square):
            return sides
        size = {"shortest_edge": sides[0]}
    side = int(size["shortest_edge"])
    if settings.get("use_square_size") or (kind == "ConvNext" and side >= 384):
        return side, side
    if kind in ("ConvNext", "PoolFormer"):
        return int(side / settings["crop_pct"])
    return int(side * 256 / 224) if kind == "Levit" else side


def _cropped_to(kind: str, settings: Settings, resized: int | Size) -> Size | None:
    if kind == "ConvNext" and isinstance(resized, int):
        size = settings["size"]
        return _sides(size if isinstance(size, int) else size["shortest_edge"])
    crops = settings.get("do_center_crop", None if "crop_size" in settings else False)
    if crops and kind not in ("ViT", "ConvNext", "Segformer"):
        return _sides(settings.get("crop_size"))
    return None if crops is None or isinstance(resized, int) else resized


def _sides(size: Any) -> Size | None:
    if isinstance(size, dict):
        return as_size((size["height"], size["width"])) if "height" in size else None
    return size and as_size((size, size) if isinstance(size, int) else size)
