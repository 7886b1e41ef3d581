"""A node's constants, folded into the form that kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokenrt.bundle.fused import FusedNode


@dataclass(frozen=True)
class PackedLayer:
    """`(operand @ weight.T) * scale + bias`, where the operand is `input * gain + shift`."""

    weight: np.ndarray  # (outputs, [height, width,] inputs): INT8 or FP16
    scale: np.ndarray | None
    bias: np.ndarray
    gain: np.ndarray
    shift: np.ndarray

    @classmethod
    def read(cls, node: FusedNode, role: str, shares_with: str = "") -> "PackedLayer":
        """Layers with the same input share one quantiser, named after the layer `shares_with`."""

        def part(name: str, default: float) -> np.ndarray:
            return np.ravel(node.constants.get(f"{role}.{name}", default)).astype(np.float64)

        stored = node.constants[f"{role}.weight"]
        weight = stored.T if stored.ndim == 2 else stored.transpose(0, 2, 3, 1)
        ones = np.ones(weight.shape[-1])
        layer = cls(weight, None, part("bias", 0), ones * part("gain", 1), ones * part("shift", 0))
        if weight.dtype != np.int8:
            return layer
        owner = role if f"{role}.input_scale" in node.constants else shares_with
        step = float(node.constants[f"{owner}.input_scale"])
        scale = part("weight_scale", 1) * step
        return replace(layer, scale=scale, gain=layer.gain / step, shift=layer.shift / step)

    @classmethod
    def stacked(cls, layers: Sequence["PackedLayer"]) -> "PackedLayer":
        """Concatenates the outputs of layers that have the same operand into one layer."""
        scales = [each.scale for each in layers if each.scale is not None]
        return replace(
            layers[0],
            weight=np.concatenate([each.weight for each in layers]),
            scale=np.concatenate(scales) if scales else None,
            bias=np.concatenate([each.bias for each in layers]),
        )

    @property
    def dtype(self) -> str:
        return "int8" if self.weight.dtype == np.int8 else "float16"

    @property
    def outputs(self) -> int:
        return len(self.weight)

    @property
    def operand(self) -> np.ndarray:
        """(2, inputs) FP32: the gain and the shift."""
        return np.array([self.gain, self.shift], np.float32)

    def has_operand_of(self, other: "PackedLayer") -> bool:
        return self.dtype == other.dtype and np.array_equal(self.operand, other.operand)

    def after(self, gain: np.ndarray, shift: np.ndarray) -> "PackedLayer":
        """Folds a preceding `x * gain + shift` into the layer."""
        return replace(self, gain=self.gain * gain, shift=self.shift + self.gain * shift)

    def scaled(self, gain: np.ndarray, shift: np.ndarray | float = 0) -> "PackedLayer":
        """Folds a following `y * gain + shift` into the layer."""
        scale = gain * (np.ones(self.outputs) if self.scale is None else self.scale)
        return replace(self, scale=scale, bias=self.bias * gain + shift)

    def with_scale_in_weights(self) -> "PackedLayer":
        """Folds the scale into FP16 weights, which saves a load. The scale must be near 1."""
        if self.dtype == "int8" or self.scale is None:
            return self
        return replace(self, weight=(self.weight.T * self.scale).T.astype(np.float16), scale=None)


def norm_of(node: FusedNode, role: str) -> np.ndarray:
    """(2, width) FP32: a LayerNorm's gain and shift."""
    return np.array([node.constants[f"{role}.{part}"] for part in ("gain", "shift")], np.float32)
