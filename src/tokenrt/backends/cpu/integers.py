"""Q/DQ around a product, restated as the integer product that ONNX Runtime runs quickly.

Its fast form is u8 x s8. Without VNNI that adds pairs in 16 bits, which is exact only for inputs
up to 127: those that follow a ReLU. Other inputs then take the slower u8 x u8.
"""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tokenrt.bundle.fused import attributes, set_nodes

FEWEST_CHANNELS = 16  # gathering narrower patches costs more than integers save
# A ReLU's output is still not negative after these ops.
KEEPS_SIGN = ("Cast", "MaxPool", "DequantizeLinear", "QuantizeLinear")


class IntegerProducts:
    def __init__(
        self, model: onnx.ModelProto, shapes: dict[str, list[int]], saturating: bool
    ) -> None:
        self.model, self.shapes, self.saturating = model, shapes, saturating
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.producers = {name: node for node in model.graph.node for name in node.output}
        self.zero_points: dict[str, int] = {}  # by the quantised tensor's name
        self.nodes: list[onnx.NodeProto] = []

    def apply(self) -> None:
        for node in self.model.graph.node:
            sources = [self.producers.get(name) for name in node.input[:2]]
            quantised = [each for each in sources if each and each.op_type == "DequantizeLinear"]
            if node.op_type == "QuantizeLinear":
                self._quantise(node)
            elif node.op_type == "MatMul" and len(quantised) == 2:
                data, weight = quantised
                self._product(data.input[0], data, self._value(weight.input[0]), weight.input[1])
                self.nodes[-1].output[0] = node.output[0]
            elif node.op_type == "Conv" and len(quantised) == 2:
                self._convolve(node, *quantised)
            else:
                if node.op_type == "DequantizeLinear" and node.input[0] in self.zero_points:
                    node.input[2] = self._constant(np.uint8(self.zero_points[node.input[0]]))
                self.nodes.append(node)
        set_nodes(self.model, self.nodes)

    def _quantise(self, node: onnx.NodeProto) -> None:
        source = self.producers.get(node.input[0])
        while source and source.op_type in KEEPS_SIGN:
            source = self.producers.get(source.input[0])
        zero = self.zero_points[node.output[0]] = 0 if source and source.op_type == "Relu" else 128
        quantised = self._add("QuantizeLinear", *node.input[:2], np.uint8(zero))
        if not zero:
            self._add("Clip", quantised, np.uint8(0), np.uint8(127))
        self.nodes[-1].output[0] = node.output[0]

    def _product(
        self, x: str, data: onnx.NodeProto, weight: np.ndarray, scales: str, bias: str = ""
    ) -> str:
        zero = self.zero_points[data.input[0]]
        unsigned = self.saturating and zero
        weights = weight.view(np.uint8) ^ np.uint8(128) if unsigned else weight
        zero_points = (np.uint8(zero), np.uint8(128) if unsigned else np.int8(0))
        inputs = (x, weights, data.input[1], scales, *zero_points, bias)
        return self._add("MatMulIntegerToFloat", *inputs, domain="com.microsoft")

    def _convolve(self, node: onnx.NodeProto, data: onnx.NodeProto, weight: onnx.NodeProto) -> None:
        """Use im2col and a MatMul, since ONNX Runtime's INT8 Conv must also quantise its output."""
        filters = self._value(weight.input[0])
        settings = attributes(node)
        shape = self.shapes.get(node.input[0], [])
        has_explicit_pads = settings.get("auto_pad", b"NOTSET") == b"NOTSET"
        has_known_shape = len(shape) == 4 and all(shape[1:])
        if not (has_explicit_pads and has_known_shape) or filters.shape[1] < FEWEST_CHANNELS:
            scales = self._value(weight.input[1]).reshape(-1, 1, 1, 1)
            node.input[1] = self._constant(filters * scales)
            self.nodes.append(node)
            return
        top, left, bottom, right = settings.get("pads", [0] * 4)
        padded_size = (shape[2] + top + bottom, shape[3] + left + right)
        indices = _patch_indices(padded_size, filters.shape[2:], settings)
        x = self._add("Transpose", data.input[0], perm=[0, 2, 3, 1])
        if top or left or bottom or right:
            pads = np.array([0, top, left, 0, 0, bottom, right, 0])
            x = self._add("Pad", x, pads, np.uint8(self.zero_points[data.input[0]]))
        if indices.shape != (*shape[2:], 1):
            x = self._add("Reshape", x, np.array([0, -1, shape[1]]))
            x = self._add("Gather", x, indices, axis=1)
            x = self._add("Reshape", x, np.array([0, 0, 0, -1]))
        matrix = filters.transpose(2, 3, 1, 0).reshape(-1, len(filters))
        x = self._product(x, data, matrix, weight.input[1], node.input[2])
        self._add("Transpose", x, perm=[0, 3, 1, 2])
        self.nodes[-1].output[0] = node.output[0]

    def _add(self, op: str, *inputs: str | np.ndarray | np.generic, **attributes: Any) -> str:
        name = f"integer:{len(self.nodes)}"
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def _value(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self.constants[name])

    def _constant(self, value: np.ndarray | np.generic) -> str:
        name = f"integer.{len(self.model.graph.initializer)}"
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _patch_indices(
    size: tuple[int, int], kernel: tuple[int, ...], settings: dict[str, Any]
) -> np.ndarray:
    """(rows, columns, taps): where each output's inputs lie in the flattened, padded map."""
    stride_y, stride_x = settings.get("strides", (1, 1))
    dilation_y, dilation_x = settings.get("dilations", (1, 1))
    reach = ((kernel[0] - 1) * dilation_y + 1, (kernel[1] - 1) * dilation_x + 1)
    indices = np.arange(size[0] * size[1], dtype=np.int32).reshape(size)
    windows = np.lib.stride_tricks.sliding_window_view(indices, reach)
    windows = windows[::stride_y, ::stride_x, ::dilation_y, ::dilation_x]
    return windows.reshape(*windows.shape[:2], -1)
