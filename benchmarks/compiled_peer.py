"""The strongest PyTorch that we could make: torch.compile at FP16, replayed as a CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tokenrt.errors import TokenrtError
from tokenrt.pipeline.catalogue import MODELS
from tokenrt.pipeline.models.ceit import Attention
from tokenrt.pipeline.models.network import new_network
from tokenrt.types import Size


def peer_device() -> str:
    if not torch.cuda.is_available():
        raise TokenrtError(f"PyTorch {torch.__version__} cannot use the GPU. Install a CUDA build.")
    return "cuda"


def peer_module(name: str, classes: int) -> nn.Module:
    """The model with fused attention, which is faster. Inductor crashes on the unfused form."""
    spec = MODELS[name]
    module = new_network(spec, [""] * classes, spec.default_size).module
    for part in module.modules():
        if isinstance(part, Attention):
            part.forward = partial(_fused_attention, part)  # type: ignore[method-assign]
    return nn.Sequential(module, _Mask(spec.default_size)) if spec.family == "vt_fpn" else module


class _Mask(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = size

    def forward(self, logits: Tensor) -> Tensor:
        return F.interpolate(logits, self.size, mode="bilinear").argmax(1).to(torch.uint8)


def compiled(function: Any) -> Any:
    torch.compiler.reset()  # or it would stop compiling after eight shapes
    torch.backends.cudnn.benchmark = True
    return torch.compile(function, dynamic=False, options={"freezing": True})


def captured(action: Callable[[], object], stream: int, repeats: int = 1) -> Callable[[], None]:
    """A function that replays the action on the stream."""
    outside, graph = torch.cuda.ExternalStream(stream), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.no_grad(), torch.cuda.stream(outside):
        for _ in range(3):
            action()
        torch.cuda.synchronize()
        graph.capture_begin()
        for _ in range(repeats):
            action()
        graph.capture_end()

    def replay(_keeps_its_tensors: object = action) -> None:
        with torch.cuda.stream(outside):
            graph.replay()

    return replay


def _fused_attention(part: Attention, x: Tensor, query_tokens: slice | None = None) -> Tensor:
    queries, keys, values = (each.transpose(1, 2) for each in part.split_heads(x, query_tokens))
    mixed = F.scaled_dot_product_attention(queries, keys, values)
    return part.proj(mixed.transpose(1, 2).flatten(2))
