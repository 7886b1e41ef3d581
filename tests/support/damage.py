"""A bundle's graph with its constants spoiled."""

import numpy as np
import onnx
from onnx import numpy_helper

from tokenrt.bundle import GRAPH


def damaged(bundle, factors=None):
    model = onnx.load_from_string(bundle.read(GRAPH))
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for name, factor in (factors or {}).items():
        value = np.asarray(numpy_helper.to_array(constants[name]) * factor)
        constants[name].CopyFrom(numpy_helper.from_array(value, name))
    return model


def zeroing(leff):
    return {f"leff{leff}/project.{part}": 0 for part in ("weight", "bias")}


def doubling(name):
    return {name: 2}
