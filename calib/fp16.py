"""Gives every node its type: FP16, unless it must be FP32. Casts go only where types meet."""

from collections.abc import Collection

import numpy as np
import onnx_graphsurgeon as gs
from onnx import TensorProto

from tokenrt import plugins
from tokenrt.graphs.groups import OpenGraph, add_beside, group_of, prefix_of, role_of
from tokenrt.graphs.nodes import LAYOUT_OPS, add_node, is_among, is_constant, prune, replace_input
from tokenrt.graphs.protos import infer_shapes

# These keep an FP32 input FP32. After an INT8 product they fuse into it, and a Cast would not.
FP32_PRESERVING = {"Add", "Sub", "Mul", "Relu", "MaxPool"}
# ONNX wants these ops' other inputs in FP32, whatever the data's type.
ONLY_FIRST_INPUT = {"Resize"}
FP32_ONLY = {"Range", "NonMaxSuppression", "ConstantOfShape", "Cast"}
ONNX_TYPES: dict[type, int] = {np.float16: TensorProto.FLOAT16, np.float32: TensorProto.FLOAT}


def convert_to_fp16(opened: OpenGraph, fp32_nodes: Collection[int]) -> None:
    graph = opened.graph
    prune(graph)
    infer_shapes(graph)
    _Typing(opened, fp32_nodes).apply()
    prune(graph)


class _Typing:
    def __init__(self, opened: OpenGraph, fp32_nodes: Collection[int]) -> None:
        self.graph, self.groups = opened.graph, opened.groups
        self.keep_fp32 = set(fp32_nodes) | {
            id(node)
            for node in self.graph.nodes
            if (group := self.groups.get(group_of(node)))
            and role_of(node) in plugins.op_of(group.kind).roles("KEEP_FP32")
        }
        self.casts: dict[tuple[str, str], gs.Variable] = {}

    def apply(self) -> None:
        last = {group_of(node): node for node in self.graph.nodes}
        for node in list(self.graph.nodes):
            places = [at for at, each in enumerate(node.inputs) if _is_float(each)]
            places = places[:1] if node.op in ONLY_FIRST_INPUT else places
            if not places or node.op == "Shape":
                continue
            dtype = self._type_of(node, [node.inputs[at] for at in places])
            for at in places:
                node.inputs[at] = self._input(node, node.inputs[at], dtype)
            for output in filter(_is_float, node.outputs):
                output.dtype = dtype if node.op != "Cast" else output.dtype
            if group_of(node) in self.groups and last[group_of(node)] is node:
                self._cast_output(node, node.outputs[0], np.float16, inside=True)
        for output in filter(_is_float, self.graph.outputs):
            self._cast_output(output.inputs[0], output, np.float32, inside=False)
        for group in self.groups.values():
            group.inputs = [
                self._cast(each, np.float16) if _is_float(each) else each for each in group.inputs
            ]

    def _type_of(self, node: gs.Node, inputs: list[gs.Tensor]) -> type:
        if id(node) in self.keep_fp32 or node.op in FP32_ONLY:
            return np.float32
        variables = [each for each in inputs if not is_constant(each)]
        is_fp32 = variables and all(each.dtype == np.float32 for each in variables)
        # Inside a fused op only pooling stays FP32: TensorRT moves the next quantiser above it.
        preserving = {"MaxPool"} if group_of(node) in self.groups else FP32_PRESERVING
        stays_fp32 = is_fp32 and (node.op in preserving or self._only_moves_to_fp32(node))
        return np.float32 if stays_fp32 else np.float16

    def _only_moves_to_fp32(self, node: gs.Node) -> bool:
        """Whether the node only changes the layout, and only for FP32 nodes of its own group."""
        readers = [each for output in node.outputs for each in output.outputs]
        return node.op in LAYOUT_OPS and all(
            group_of(each) == group_of(node)
            and (id(each) in self.keep_fp32 or self._only_moves_to_fp32(each))
            for each in readers
        )

    def _input(self, node: gs.Node, tensor: gs.Tensor, dtype: type) -> gs.Tensor:
        if is_constant(tensor):
            same = tensor.dtype == dtype
            return tensor if same else gs.Constant(tensor.name, tensor.values.astype(dtype))
        group = self.groups.get(group_of(node))
        if group and is_among(tensor, group.inputs):
            tensor = self._cast(tensor, np.float16)  # a fused op's inputs are always FP16
        return self._cast(tensor, dtype, node if group else None)

    def _cast(self, tensor: gs.Tensor, dtype: type, beside: gs.Node | None = None) -> gs.Tensor:
        if tensor.dtype == dtype:
            return tensor
        key = (tensor.name, group_of(beside) if beside else "")
        if key not in self.casts:
            to, suffix = ONNX_TYPES[dtype], f"cast{len(self.casts)}"
            if beside:
                cast = add_beside(self.graph, beside, "Cast", suffix, tensor, to=to)
            else:
                cast = add_node(self.graph, "Cast", suffix, [tensor], to=to)
            cast.dtype, cast.shape = dtype, tensor.shape
            self.casts[key] = cast
        return self.casts[key]

    def _cast_output(self, node: gs.Node, output: gs.Tensor, dtype: type, inside: bool) -> None:
        """Put a Cast between a node and its output, which keeps its name.

        `inside` puts the Cast in the node's fused op. Otherwise readers get the uncast tensor.
        """
        if output.dtype == dtype:
            return
        raw = gs.Variable(f"{prefix_of(node)}:raw", output.dtype, output.shape)
        node.outputs = [raw if each is output else each for each in node.outputs]
        if not inside:
            for reader in list(output.outputs):
                replace_input(reader, output, raw)
        cast = self._cast(raw, dtype, node if inside else None)
        cast.inputs[0].outputs = [output]
        output.dtype = dtype


def _is_float(tensor: gs.Tensor) -> bool:
    return tensor.dtype is not None and tensor.dtype in (np.float16, np.float32)
