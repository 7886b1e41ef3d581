"""A bundle's graph to a serialised engine, with either TensorRT."""

from collections.abc import Collection
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tokenrt.backends.tensorrt import plugin
from tokenrt.backends.tensorrt.library import Library
from tokenrt.backends.tensorrt.norms import with_fp32_norms
from tokenrt.bundle import GRAPH, Bundle
from tokenrt.bundle.fused import attributes, inline, set_nodes
from tokenrt.bundle.kernels import ends_of, read_constants
from tokenrt.bundle.launch_plan import Join
from tokenrt.errors import TokenrtError
from tokenrt.utils.files import write_whole


def graph_for_parser(bundle: Bundle, plugin_kinds: Collection[str] = ()) -> onnx.ModelProto:
    """Launch plans of these kinds as plugin nodes, and all else in standard ops."""
    model, compiled = onnx.load_from_string(bundle.read(GRAPH)), bundle.compiled
    joins = [join for join in compiled.plugins if compiled.plan(join).kind in plugin_kinds]
    constants = read_constants(bundle) if joins else {}
    nodes = [_plugin_node(model, join, bool(constants[join])) for join in joins]
    inline(model)
    for join, node in zip(joins, nodes, strict=True):
        if constants[join]:  # as INT32, a type that any plugin may take
            packed = np.frombuffer(constants[join], np.int32)
            model.graph.initializer.append(numpy_helper.from_array(packed, node.input[-1]))
    taken = {name for node in nodes for name in node.output}
    nodes += [node for node in model.graph.node if taken.isdisjoint(node.output)]
    _adapt_to_tensorrt_10_3(nodes, {each.name: each.dims for each in model.graph.initializer})
    producers = {name: at for at, node in enumerate(nodes) for name in node.output}
    needs = {
        at: [producers[name] for name in node.input if name in producers]
        for at, node in enumerate(nodes)
    }
    set_nodes(model, [nodes[at] for at in TopologicalSorter(needs).static_order()])
    return model


def _adapt_to_tensorrt_10_3(nodes: list[onnx.NodeProto], shapes: dict[str, Any]) -> None:
    """uint8 may feed nothing but its Cast, and a quantised Conv must state its kernel's size."""
    cast = next(node for node in nodes if node.op_type == "Cast" and node.input[0] == "images")
    for node in nodes:
        if node.op_type == "Shape" and node.input[0] == "images":
            node.input[0] = cast.output[0]
        elif node.op_type == "DequantizeLinear" and node.input[0] in shapes:
            shapes[node.output[0]] = shapes[node.input[0]]
    for node in nodes:
        is_unstated = node.op_type == "Conv" and "kernel_shape" not in attributes(node)
        if is_unstated and node.input[1] in shapes:
            node.attribute.append(helper.make_attribute("kernel_shape", shapes[node.input[1]][2:]))


def with_one_image(original: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose batch is 1, so that TensorRT knows every shape when it builds."""
    model = onnx.ModelProto()
    model.CopyFrom(original)
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for axis in value.type.tensor_type.shape.dim[:1]:
            if axis.dim_param == "batch":
                axis.dim_value = 1
    return model


def _plugin_node(model: onnx.ModelProto, join: Join, has_constants: bool) -> onnx.NodeProto:
    name, (inputs, outputs) = join.nodes[0], ends_of(join, model)
    if has_constants:
        inputs.append(f"{name}/constants")
    identity = {"plugin_version": plugin.VERSION, "plugin_namespace": plugin.NAMESPACE}
    return helper.make_node(plugin.NAME, inputs, outputs, name, plan=join.plan, **identity)


def parse(library: Library, builder: Any, model: onnx.ModelProto, batch: int) -> tuple[Any, ...]:
    """Returns (network, parser, serialised model). Keep the last two alive during the build."""
    flags = 1 << int(library.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    model = with_one_image(model) if batch == 1 else model
    # Parsers around 10.3 may refuse LayerNormalization in a strongly typed network.
    for whole_norms in (True, False):
        network = library.checked(builder.create_network(flags), "create a network")
        parser = library.trt.OnnxParser(network, library.logger)
        if parser.parse(content := with_fp32_norms(model, whole_norms).SerializeToString()):
            return network, parser, content
    cause = parser.get_error(0) if parser.num_errors else "it gave no reason"
    raise TokenrtError(f"{library.name} could not parse the graph: {cause}")


def build_engine(
    library: Library, model: onnx.ModelProto, batch: int, timings: Path | None = None
) -> bytes:
    """`timings` is a cache file that lets later builds skip the layers that earlier ones timed."""
    trt, checked, builder = library.trt, library.checked, library.builder()
    network, *_weights = parse(library, builder, model, batch)
    config = checked(builder.create_builder_config(), "create a configuration")
    if library.backend == "tensorrt":
        config.clear_flag(trt.BuilderFlag.TF32)
    images = network.get_input(0)
    if images.shape[0] == -1:
        image = tuple(images.shape)[1:]
        profile = builder.create_optimization_profile()
        profile.set_shape(images.name, (1, *image), (batch, *image), (batch, *image))
        checked(config.add_optimization_profile(profile) >= 0, "take the batch's range")
    if timings:
        cache = config.create_timing_cache(timings.read_bytes() if timings.exists() else b"")
        if cache is None or not config.set_timing_cache(cache, False):  # damaged, or another GPU's
            checked(config.set_timing_cache(config.create_timing_cache(b""), False), "use timings")
    library.errors.clear()
    engine = builder.build_serialized_network(network, config)
    library.errors.extend(map(str, plugin.launch_failures[-1:]))
    engine = checked(engine, "build an engine")
    if timings:
        write_whole(timings, bytes(config.get_timing_cache().serialize()))
    return bytes(engine)
