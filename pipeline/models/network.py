"""A network together with what is needed to use it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tokenrt.pipeline.catalogue import ModelSpec
from tokenrt.pipeline.models.ceit import CeiT
from tokenrt.pipeline.models.resnet import ResNet
from tokenrt.pipeline.models.vt import VTFPN, VTResNet
from tokenrt.preprocess import IMAGENET_MEAN, IMAGENET_STD
from tokenrt.types import Size


@dataclass(frozen=True)
class Network:
    spec: ModelSpec
    module: nn.Module
    labels: list[str]
    size: Size
    ranges: dict[str, Any] | None = None
    notice: str = ""  # a limit on its use


def new_network(spec: ModelSpec, labels: list[str], size: Size) -> Network:
    spec.check_size(size)
    module: nn.Module
    if spec.family == "ceit":
        module = CeiT(spec.scale, len(labels), size)
    else:
        family = {"vt": VTResNet, "vt_fpn": VTFPN, "resnet": ResNet}[spec.family]
        module = family(spec.scale, len(labels))
    return Network(spec, module.eval(), labels, size)


def normalise(images: np.ndarray | Tensor) -> Tensor:
    """(batch, height, width, 3) BGR uint8 to the networks' input."""
    rgb = torch.as_tensor(images).flip(-1) / 255
    normalised = (rgb - rgb.new_tensor(IMAGENET_MEAN)) / rgb.new_tensor(IMAGENET_STD)
    return normalised.permute(0, 3, 1, 2)
