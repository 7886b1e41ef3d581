"""ONNX files of a few nodes, whose right answers can be told by eye."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

SIDE = 64
QUARTER_BRIGHT = np.zeros((SIDE, SIDE), np.uint8)
QUARTER_BRIGHT[:, 48:] = 255


def save(path, nodes, constants, outputs=("y",), side=SIDE, **metadata):
    graph = helper.make_graph(
        [helper.make_node(op, inputs, [output], **more) for op, inputs, output, more in nodes],
        "handmade",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 3, side, side])],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.float32(value), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def echo(path, classes=3, before=(), constants=None, side=SIDE, **metadata):
    """A classifier whose first three logits are the means of the channels that it is fed."""
    nodes = [
        *before,
        ("GlobalAveragePool", [before[-1][2] if before else "x"], "pooled", {}),
        ("Flatten", ["pooled"], "flat", {}),
        ("MatMul", ["flat", "w"], "y", {}),
    ]
    return save(path, nodes, {"w": np.eye(3, classes), **(constants or {})}, side=side, **metadata)


def brightness(path, **metadata):
    """A segmenter whose class 1 is where its input is above 0."""
    nodes = [("Conv", ["x", "w"], "y", {"strides": [2, 2]})]
    return save(path, nodes, {"w": np.full((1, 3, 2, 2), 0.25)}, **metadata)


def wide_threshold(path):
    """Wide enough for INT8. Fed 0 to 1, its class 1 is above about three quarters of white."""
    random, nodes, constants = np.random.default_rng(0), [], {}
    for at, inputs in enumerate((3, 64, 64)):
        constants[f"w{at}"] = np.abs(random.normal(size=(64, inputs, 3, 3))) / (9 * inputs)
        source = f"relu{at - 1}" if at else "x"
        nodes.append(("Conv", [source, f"w{at}"], f"conv{at}", {"pads": [1] * 4, "name": f"c{at}"}))
        nodes.append(("Relu", [f"conv{at}"], f"relu{at}", {}))
    constants |= {"head": np.arange(2).repeat(64).reshape(2, 64, 1, 1) / 32, "bias": [0, -0.77]}
    nodes.append(("Conv", ["relu2", "head", "bias"], "y", {}))
    return save(path, nodes, constants, side=128, mean="0", std="1")
