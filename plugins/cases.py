"""Example nodes, with the plain PyTorch that they are checked and timed against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tokenrt.bundle.fused import FusedNode
from tokenrt.bundle.launch_plan import Port

STEP = 3 / 127  # the scale of INT8 inputs, small enough that some values clip

Constants = dict[str, Tensor]
Reference = Callable[[FusedNode, Constants, list[Tensor]], Tensor]


@dataclass(frozen=True)
class Case:
    title: str
    node: FusedNode
    reference: Reference
    input_scale: float = 1.0
    judge: Callable[[Tensor, Any, list[Tensor]], str | None] | None = None  # in place of `mismatch`

    def inputs(self, batch: int) -> list[Tensor]:
        generator = torch.Generator().manual_seed(batch)

        def draw(port: Port) -> Tensor:
            shape = (batch, *port.shape)
            if port.dtype == "uint8":
                return torch.randint(256, shape, generator=generator, dtype=torch.uint8)
            if port.dtype == "int8":
                values = 40 * torch.randn(shape, generator=generator)
                return values.clamp(-128, 127).to(torch.int8)
            return (torch.randn(shape, generator=generator) * self.input_scale).half()

        return [draw(port) for port in self.node.inputs]

    def constants(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> Constants:
        return {
            name: torch.tensor(array).to(device, dtype)
            for name, array in self.node.constants.items()
        }

    def expected(self, inputs: list[Tensor], dtype: torch.dtype = torch.float64) -> Tensor:
        constants = self.constants(dtype, inputs[0].device)
        return self.reference(self.node, constants, [value.to(dtype) for value in inputs])

    def mismatch(self, output: Tensor, inputs: list[Tensor]) -> str | None:
        """Against float64, a kernel's error may be at most twice that of PyTorch in FP16."""
        if not output.isfinite().all():
            return "its output is not finite"
        exact, output = self.expected(inputs), output.double()
        # Where FP16 overflows, the baseline is the FP32 result rounded to FP16.
        plain = self.expected(inputs, torch.float16)
        if not plain.isfinite().all():
            plain = self.expected(inputs, torch.float32).half()
        for name, size in (("RMS", lambda e: e.square().mean().sqrt()), ("largest", torch.max)):
            error, allowed = (float(size((each - exact).abs())) for each in (output, plain))
            allowed = 2 * allowed + 1e-4 * float(size(exact.abs()))
            if error > allowed:
                return f"its {name} error is {error:.2e}, and {allowed:.2e} is allowed"
        return None


def types_title(int8: Sequence[bool]) -> str:
    names = ["int8" if each else "fp16" for each in int8]
    return names[0] if len(set(names)) == 1 else "+".join(names)


def random_norm(role: str, width: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    return {
        f"{role}.gain": random.uniform(0.7, 1.3, width).astype(np.float16),
        f"{role}.shift": random.normal(0, 0.1, width).astype(np.float16),
    }


def random_layer(
    role: str, shape: tuple[int, int], int8: bool, random: np.random.Generator
) -> dict[str, np.ndarray]:
    weight = random.normal(0, shape[0] ** -0.5, shape)
    bias = random.normal(0, 0.1, shape[1])
    if not int8:
        return {
            f"{role}.weight": weight.astype(np.float16),
            f"{role}.bias": bias.astype(np.float16),
        }
    scales = (np.abs(weight).max(0) / 127).astype(np.float32)
    return {
        f"{role}.weight": np.rint(weight / scales).astype(np.int8),
        f"{role}.bias": bias.astype(np.float32),
        f"{role}.weight_scale": scales,
        f"{role}.input_scale": np.array(STEP, np.float32),
        **(random_smoothing(role, shape[0], random) if role == "project" else {}),
    }


def random_smoothing(role: str, width: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    """The shift is a multiple of the quantisation scale, as it is after calibration."""
    return {
        f"{role}.gain": random.uniform(0.7, 1.3, width).astype(np.float32),
        f"{role}.shift": (random.integers(-8, 8, width) * STEP).astype(np.float32),
    }


def norm(x: Tensor, constants: Constants, role: str, epsilon: float) -> Tensor:
    gain, shift = constants[f"{role}.gain"], constants[f"{role}.shift"]
    return F.layer_norm(x, gain.shape, gain, shift, epsilon)


def linear(x: Tensor, constants: Constants, role: str) -> Tensor:
    x, weight = operands(x, constants, role)
    return F.linear(x, weight.T, constants[f"{role}.bias"])


def attention(queries: Tensor, keys: Tensor, values: Tensor, heads: float) -> Tensor:
    queries, keys, values = (
        each.unflatten(2, (int(heads), -1)).transpose(1, 2) for each in (queries, keys, values)
    )
    attended = F.scaled_dot_product_attention(queries, keys, values, scale=1.0)
    return attended.transpose(1, 2).flatten(2)


def operands(x: Tensor, constants: Constants, role: str) -> tuple[Tensor, Tensor]:
    """A layer's input and weights, quantised and dequantised if the layer is INT8."""
    weight = constants[f"{role}.weight"]
    if f"{role}.gain" in constants:
        x = x * constants[f"{role}.gain"] + constants[f"{role}.shift"]
    if (scale := constants.get(f"{role}.input_scale")) is not None:
        x = (x / scale).round().clamp(-128, 127) * scale
        scales = constants[f"{role}.weight_scale"]
        weight = weight * (scales if weight.ndim == 2 else scales[:, None, None, None])
    return x, weight
