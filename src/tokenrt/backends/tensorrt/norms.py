"""LayerNorm with FP32 statistics. In a strongly typed network, only casts can ask for that."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tokenrt.bundle.fused import attributes, set_nodes


def with_fp32_norms(original: onnx.ModelProto, whole: bool = True) -> onnx.ModelProto:
    """Return a rewritten copy. Unless `whole`, each LayerNorm becomes elementary ops."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str | np.ndarray, **stated: int) -> str:
        name = f"{node.name}:{len(nodes)}"
        names = []
        for at, each in enumerate(inputs):
            names.append(each if isinstance(each, str) else f"{name}.{at}")
            if not isinstance(each, str):
                model.graph.initializer.append(numpy_helper.from_array(each, names[-1]))
        nodes.append(helper.make_node(op, names, [name], name, **stated))  # type: ignore[arg-type]
        return name

    for node in original.graph.node:
        if node.op_type != "LayerNormalization" or not set(node.input[1:]) <= set(constants):
            nodes.append(node)
            continue
        stored = constants[node.input[1]].data_type
        affine = [
            numpy_helper.to_array(constants[each]).astype(np.float32) for each in node.input[1:]
        ]
        settings = attributes(node)
        x = node.input[0]
        x = x if stored == TensorProto.FLOAT else add("Cast", x, to=TensorProto.FLOAT)
        if whole:
            x = add("LayerNormalization", x, *affine, **settings)
        else:
            axes = np.arange(-affine[0].ndim, 0, dtype=np.int64)
            x = add("Sub", x, add("ReduceMean", x, axes))
            variance = add("ReduceMean", add("Mul", x, x), axes)
            epsilon = np.array(settings.get("epsilon", 1e-5), np.float32)
            x = add("Div", x, add("Sqrt", add("Add", variance, epsilon)))
            for op, values in zip(("Mul", "Add"), affine, strict=False):
                x = add(op, x, values)
        if stored != TensorProto.FLOAT:
            add("Cast", x, to=stored)
        nodes[-1].output[0] = node.output[0]
    set_nodes(model, nodes)
    return model
