"""The models that can be named. Free of torch, so that an unchanged build stays quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tokenrt.errors import TokenrtError, check_input_limits
from tokenrt.preprocess import DEFAULT_RESIZE, USUAL_FITS, Fit
from tokenrt.types import Size, Task


@dataclass(frozen=True)
class ModelSpec:
    name: str
    family: Literal["ceit", "vt", "vt_fpn", "resnet"]
    scale: int  # CeiT's width, or the ResNet's depth

    @property
    def task(self) -> Task:
        return "segmentation" if self.family == "vt_fpn" else "classification"

    @property
    def fit(self) -> Fit:
        return USUAL_FITS[DEFAULT_RESIZE[self.task]]

    @property
    def stride(self) -> int:
        return 32 if self.family == "vt_fpn" else 16

    @property
    def default_size(self) -> Size:
        return (512, 512) if self.family == "vt_fpn" else (224, 224)

    @property
    def demo_weights(self) -> Path | None:
        path = Path(__file__).parent / "demo" / f"{self.name}.safetensors"
        return path if path.exists() else None

    def check_size(self, size: Size) -> None:
        check_input_limits(size)
        if size[0] % self.stride or size[1] % self.stride:
            raise TokenrtError(
                f"SIZE is {size[0]}x{size[1]}; {self.name} needs multiples of {self.stride}."
            )
        if self.family == "ceit" and max(size) > 768:
            raise TokenrtError(f"SIZE is {size[0]}x{size[1]}; CeiT's limit is 768 a side.")


MODELS = {
    spec.name: spec
    for spec in (
        ModelSpec("ceit_t", "ceit", 192),
        ModelSpec("ceit_s", "ceit", 384),
        ModelSpec("ceit_b", "ceit", 768),
        *(ModelSpec(f"vt_r{depth}", "vt", depth) for depth in (18, 34, 50, 101)),
        *(ModelSpec(f"vt_fpn_r{depth}", "vt_fpn", depth) for depth in (18, 50, 101)),
        ModelSpec("resnet18", "resnet", 18),
    )
}


def find_model(name: str) -> ModelSpec:
    if name not in MODELS:
        raise TokenrtError(f"There is no model {name!r}. Choose from {', '.join(MODELS)}.")
    return MODELS[name]
