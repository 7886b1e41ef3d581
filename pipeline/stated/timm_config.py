"""timm's `config.json`, as on the Hugging Face hub."""

import re
from pathlib import Path
from typing import Any

from tokenrt.pipeline.imagenet import imagenet_labels
from tokenrt.pipeline.stated.facts import (
    ClassNames,
    Normalisation,
    Resizing,
    Stated,
    as_size,
    read_config,
    understanding,
)


def from_timm(folder: Path) -> Stated:
    config = read_config(path := folder / "config.json")
    if "architecture" not in config or not {"pretrained_cfg", "crop_pct"} & set(config):
        return Stated()
    with understanding(path):
        # The top level describes the model as it was saved. Older files have only that level.
        settings = config.get("pretrained_cfg", {}) | config
        normalisation = None
        if "mean" in settings and "std" in settings:
            normalisation = Normalisation.of(settings["mean"], settings["std"], path)
        size = as_size(settings["input_size"][1:]) if "input_size" in settings else None
        return Stated(normalisation, _resizing(settings, path), size, _names(settings, path))


def _resizing(settings: dict[str, Any], path: Path) -> Resizing:
    mode = settings.get("crop_mode", "center")
    if mode not in ("center", "squash"):
        return Resizing(None, str(path), f"crop_mode={mode}")
    crop, interpolation = settings.get("crop_pct", 0.875), settings.get("interpolation", "bicubic")
    return Resizing.of("crop" if mode == "center" else "stretch", crop, interpolation, path)


def _names(settings: dict[str, Any], path: Path) -> ClassNames | None:
    if names := ClassNames.of(settings.get("label_names") or settings.get("labels"), path):
        return names
    # A tag such as `augreg_in21k_ft_in1k` ends with the data set that the head was trained on.
    data_sets = re.findall(r"(?:^|_)(in\d+k|ft_[a-z0-9]+)", settings.get("tag", ""))
    is_imagenet = data_sets[-1:] in (["in1k"], ["ft_in1k"]) and settings.get("num_classes") == 1000
    return ClassNames(imagenet_labels(), str(path)) if is_imagenet and imagenet_labels() else None
