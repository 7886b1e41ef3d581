"""Example nodes, with the plain PyTorch that they are checked and timed against."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tokenrt.kernels.plan import FusedNode

Constants = dict[str, Tensor]
Reference = Callable[[FusedNode, Constants, list[Tensor]], Tensor]


@dataclass(frozen=True)
class Case:
    title: str
    node: FusedNode
    reference: Reference
    multiply_adds: int
    unfused_elements: list[int]  # read and written by each launch of the unfused graph
    input_scale: float = 1.0
    timed: bool = False  # a shape of the shipped models

    @property
    def least_bytes(self) -> int:
        """For one image: its inputs and output, once each, in FP16."""
        output = self.expected(self.inputs(1), torch.float32)
        return 2 * (sum(int(np.prod(shape)) for shape in self.node.input_shapes) + output.numel())

    @property
    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self.node.constants.values())

    @property
    def is_int8(self) -> bool:
        return any(array.dtype == np.int8 for array in self.node.constants.values())

    def inputs(self, batch: int) -> list[Tensor]:
        """FP16, with maps channel-last."""
        generator = torch.Generator().manual_seed(batch)
        values = [
            torch.randn(batch, *shape, generator=generator) for shape in self.node.input_shapes
        ]
        return [stored((value * self.input_scale).half()) for value in values]

    def constants(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> Constants:
        return {
            name: torch.tensor(array).to(device, dtype)
            for name, array in self.node.constants.items()
        }

    def expected(self, inputs: list[Tensor], dtype: torch.dtype = torch.float64) -> Tensor:
        constants = self.constants(dtype, inputs[0].device)
        return self.reference(self.node, constants, [value.to(dtype) for value in inputs])

    def miss(self, output: Tensor, inputs: list[Tensor]) -> str | None:
        """A kernel may err twice as much as PyTorch does in FP16, against float64."""
        if not output.isfinite().all():
            return "its output is not finite"
        exact = self.expected(inputs)
        # Where FP16 overflows, the yardstick is FP32 rounded at the end.
        plain = self.expected(inputs, torch.float16)
        if not plain.isfinite().all():
            plain = self.expected(inputs, torch.float32).half()
        for name, size in (("RMS", lambda e: e.square().mean().sqrt()), ("largest", torch.max)):
            error, allowed = (float(size((each - exact).abs())) for each in (output, plain))
            allowed = 2 * allowed + 1e-4 * float(size(exact.abs()))
            if error > allowed:
                return f"its {name} error is {error:.2e}, and {allowed:.2e} is allowed"
        return None


def stored(tensor: Tensor) -> Tensor:
    return (
        tensor.contiguous(memory_format=torch.channels_last)
        if tensor.ndim == 4
        else tensor.contiguous()
    )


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
        f"{role}.input_scale": np.array(3 / 127, np.float32),  # tight enough to clip a little
        **(random_norm(role, shape[0], random) if role == "project" else {}),
    }


def norm(x: Tensor, constants: Constants, role: str, epsilon: float) -> Tensor:
    gain, shift = constants[f"{role}.gain"], constants[f"{role}.shift"]
    return F.layer_norm(x, gain.shape, gain, shift, epsilon)


def linear(x: Tensor, constants: Constants, role: str) -> Tensor:
    weight = constants[f"{role}.weight"]
    if f"{role}.gain" in constants:
        x = x * constants[f"{role}.gain"] + constants[f"{role}.shift"]
    if (scale := constants.get(f"{role}.input_scale")) is not None:
        x = (x / scale).round().clamp(-128, 127) * scale
        weight = weight * constants[f"{role}.weight_scale"]
    return F.linear(x, weight.T, constants[f"{role}.bias"])
