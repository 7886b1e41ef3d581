"""Runs a graph with chosen nodes carried out by Python, and the rest by ONNX Runtime."""

import itertools

import numpy as np
import onnx
import torch
from onnx import helper

from tests.support.interpreter import interpreted
from tokenrt.backends.cpu import open_session
from tokenrt.backends.cpu.graph import lower_for_cpu
from tokenrt.bundle.fused import DOMAIN, fused_nodes


def run_nodes(model, nodes, values):
    """Add these nodes' outputs to `values`, with FP16 rounded as on a GPU."""
    # The CPU restates Q and DQ as a pair, so a quantiser from an earlier part is run again here.
    quantisers = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    read = {name for node in nodes for name in node.input}
    nodes = [*(x for x in quantisers if x.output[0] in read and x not in nodes), *nodes]
    made = [name for node in nodes for name in node.output]
    read = {name for node in nodes for name in node.input}
    feeds = {name: values[name] for name in read if name in values and name not in made}
    wanted = {name for node in model.graph.node if node not in nodes for name in node.input}
    wanted |= {node.input[0] for node in quantisers}
    wanted = [name for name in made if name in wanted | {each.name for each in model.graph.output}]
    graph = helper.make_graph(
        nodes,
        "part",
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), None)
            for n, v in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in wanted],
        [tensor for tensor in model.graph.initializer if tensor.name in read],
    )
    functions = [each for each in model.functions if each.overload in {node.name for node in nodes}]
    part = helper.make_model(graph, opset_imports=model.opset_import, functions=functions)
    lower_for_cpu(part, exact_fp16=True, saturating=True)
    as_fp32 = {n: v.astype(np.float32) if v.dtype == np.float16 else v for n, v in feeds.items()}
    half = {
        each.name
        for each in model.graph.value_info
        if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    }
    for name, value in zip(wanted, open_session(part, threads=1).run(wanted, as_fp32), strict=True):
        values[name] = value.astype(np.float16) if name in half else value


def run_with_kernels(model, images, tactic=0, watch=None):
    """The real kernels, interpreted one op at a time, in the place of the definitions."""
    fused, values = fused_nodes(model), {"images": images}
    for is_fused, nodes in itertools.groupby(model.graph.node, lambda node: node.domain == DOMAIN):
        if not is_fused:
            run_nodes(model, list(nodes), values)
            continue
        for node in nodes:
            op = interpreted(fused[node.name])
            inputs = [torch.tensor(values[name]) for name in node.input[: len(op.plan.inputs)]]
            choices = list(op.every_tactic())
            output = op(inputs, choices[tactic % len(choices)]).numpy()
            if watch:
                watch(node, values, output)
            values[node.output[0]] = output
    return {each.name: values[each.name] for each in model.graph.output}
