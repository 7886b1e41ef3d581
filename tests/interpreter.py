"""Carries out launch plans in Triton's interpreter."""

import ctypes
import importlib

import numpy as np
import torch

from plugins.cases import stored
from tokenrt.kernels.plan import Addresses, pack_constants


def pointer_to(address, dtype):
    """The interpreter takes a tensor's address and type, and never looks at its length."""
    return torch.frombuffer((ctypes.c_byte * 4).from_address(address), dtype=getattr(torch, dtype))


def run_plan(compilable, node, inputs, tactic=0):
    """Outputs and workspace start as NaN, so that whatever is left unwritten shows."""
    plan, batch = compilable.plan, len(inputs[0])
    inputs = [stored(value.half().contiguous()) for value in inputs]
    output = stored(torch.full((batch, *plan.output_shape), torch.nan, dtype=torch.float16))
    constants = pack_constants(node.constants)
    workspace = np.full(batch * plan.workspace, 0xFF, np.uint8)
    addresses = Addresses(
        [value.data_ptr() for value in inputs],
        output.data_ptr(),
        constants.ctypes.data,
        workspace.ctypes.data,
    )
    for launch in plan.tactics[tactic]:
        kernel = compilable.kernels[launch.kernel]
        places = iter(addresses.resolve(pointer, batch) for pointer in launch.arguments)
        arguments = [
            dtype and pointer_to(next(places), dtype) for dtype in kernel.pointers.values()
        ]
        function = getattr(importlib.import_module(kernel.module), kernel.function)
        with np.errstate(over="ignore"):
            function[(*launch.grid, batch)](*arguments, **kernel.constants)
    return output
