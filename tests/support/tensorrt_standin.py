"""A stand-in for TensorRT, which does not install here. The driver under it is real.

It keeps the rules that TensorRT documents. Standard nodes run on ONNX Runtime, as host functions on
the stream, and the product's plugin launches its compiled kernels on pinned memory.
"""

import copy
import ctypes
import enum
import itertools
from functools import partial
from types import SimpleNamespace as Namespace

import numpy as np
import onnx

from tests.support.mixed_runs import run_nodes
from tokenrt.backends.cpu import open_session
from tokenrt.backends.tensorrt import plugin
from tokenrt.bundle.fused import attributes, port_of
from tokenrt.cuda.gpu import call, driver
from tokenrt.cuda.operations import Download, Upload
from tokenrt.cuda.resources import Resources

HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def on_gpu(array):
    """The GPU's address of pinned memory, which under unified addressing is the CPU's."""
    return array.ctypes.data


class TensorRT:
    """A plan is the ONNX model. `spoil` may change the outputs of a run with these plugins."""

    __version__ = "10.3.0"
    DataType = enum.Enum("DataType", "HALF FLOAT INT32")
    TensorFormat = enum.Enum("TensorFormat", "LINEAR HWC8")
    PluginFieldType = Namespace(INT32=5)
    NetworkDefinitionCreationFlag = Namespace(STRONGLY_TYPED=1)
    BuilderFlag = Namespace(TF32=7)
    ILogger = type("ILogger", (), {})
    IProfiler = type("IProfiler", (), {})
    LayerInformationFormat = Namespace(ONELINE=0)
    PluginFieldCollection = list
    ExecutionContextAllocationStrategy = Namespace(USER_MANAGED=2)
    nptype = staticmethod(onnx.helper.tensor_dtype_to_np_dtype)

    def __init__(self):
        self.builds, self.runs_fail, self.has_tf32 = 0, False, True
        self.errors, self.host_functions = [], []  # graphs call those for as long as they live
        self.refused_ops, self.spoil = set(), lambda kinds, outputs: None
        self.timings_read = []
        for name in ("V3", "V3OneCore", "V3OneBuild", "V3OneRuntime", "CreatorV3One"):
            setattr(self, f"IPlugin{name}", type(name, (), {}))

    def submit(self, work, stream):
        def guarded(_):
            try:
                work()
            except Exception as error:  # ctypes would only print it
                self.errors.append(error)

        self.host_functions.append(function := HostFunction(guarded))
        address = ctypes.cast(function, ctypes.c_void_p).value
        call(driver().cuLaunchHostFunc, stream, driver().CUhostFn(address), 0)

    def PluginField(self, name, data, kind):
        assert data.dtype == np.int32 and data.size == 1
        return Namespace(name=name, data=data)

    def DimsExprs(self, rank):
        return [None] * rank

    def get_plugin_registry(self):
        return Namespace(
            register_creator=lambda creator, _: setattr(self, "creator", creator) or True
        )

    def OnnxParser(self, network, logger):
        def parse(content):
            network.model = model = onnx.load_from_string(content)
            assert not model.functions and {node.domain for node in model.graph.node} == {""}
            known = {"", *(each.name for each in (*model.graph.input, *model.graph.initializer))}
            for node in model.graph.node:
                assert known >= set(node.input), f"{node.name} comes before its inputs"
                known.update(node.output)
                is_pixels = (
                    model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
                )
                assert "images" not in node.input or node.op_type == "Cast" or not is_pixels
                assert node.op_type != "Conv" or "kernel_shape" in [a.name for a in node.attribute]
            network.get_input = lambda _: Namespace(
                name="images", shape=shape_of(model.graph.input[0])
            )
            return not self.refused_ops & {node.op_type for node in model.graph.node}

        return Namespace(parse=parse, num_errors=1, get_error=lambda _: "an op is refused")

    def Builder(self, logger):
        def build(network, config):
            assert (network.flags, config.cleared) == (2, [7] if self.has_tf32 else [])
            model, (batch, *image) = network.model, shape_of(network.model.graph.input[0])
            assert len(config.profiles) == (batch == -1)
            least, best, most = config.profiles[0].shapes if batch == -1 else [(batch, *image)] * 3
            assert least[0] <= best[0] == most[0]
            assert all(list(each[1:]) == image for each in (least, best, most))
            assert (batch == 1) == (most[0] == 1), "one image needs no dynamic shapes"
            model.doc_string = f"{least[0]} {most[0]}"
            self.builds += 1
            return model.SerializeToString()

        def profile():
            made = Namespace(set_shape=lambda name, *shapes: setattr(made, "shapes", shapes))
            return made

        def new_config():
            cache, cleared, profiles = Namespace(serialize=lambda: b"timings"), [], []
            return Namespace(
                cleared=cleared,
                profiles=profiles,
                clear_flag=cleared.append,
                add_optimization_profile=lambda each: profiles.append(each) or 0,
                create_timing_cache=lambda content: self.timings_read.append(content) or cache,
                set_timing_cache=lambda *_: True,
                get_timing_cache=lambda: cache,
            )

        return Namespace(
            create_network=lambda flags: Namespace(flags=flags),
            create_builder_config=new_config,
            create_optimization_profile=profile,
            build_serialized_network=build,
        )

    def Runtime(self, logger):
        return Namespace(
            deserialize_cuda_engine=lambda plan: Engine(self, onnx.load_from_string(plan))
        )


def is_plugin(node):
    return node.op_type == plugin.NAME


def shape_of(value):
    return [axis.dim_value or -1 for axis in value.type.tensor_type.shape.dim]


class Engine:
    """A copy of it is an execution context."""

    device_memory_size_v2, has_memory, profiler = 512, False, None

    def __init__(self, trt, model):
        self.trt, self.model, self.addresses = trt, model, {}
        self.least_batch, self.largest_batch = map(int, model.doc_string.split())
        self.tensors = {each.name: each for each in (*model.graph.input, *model.graph.output)}
        self.num_io_tensors, self.get_tensor_name = (
            len(self.tensors),
            list(self.tensors).__getitem__,
        )
        self.num_layers, self.resources = len(model.graph.node), Resources()
        self.pinned = {
            name: self.poisoned((self.largest_batch, *shape_of(value)[1:]), self._dtype(name))
            for name, value in self.tensors.items()
        }
        self.layers = {
            node.name: PluginLayer(self, node) for node in model.graph.node if is_plugin(node)
        }

    def poisoned(self, shape, dtype):
        array = self.resources.pinned(tuple(shape), dtype)
        array.view(np.uint8).fill(0xFF)
        return array

    def _dtype(self, name):
        return np.dtype(self.trt.nptype(self.get_tensor_dtype(name))).name

    def create_execution_context(self, strategy):
        context = copy.copy(self)
        context.addresses, context.shape = {}, None
        return context

    def set_device_memory(self, address, size):
        self.has_memory = address > 0 and size >= self.device_memory_size_v2

    def create_engine_inspector(self):
        return Namespace(get_layer_information=lambda at, _: self.model.graph.node[at].name)

    def get_tensor_shape(self, name):
        return shape_of(self.tensors[name])

    def get_tensor_dtype(self, name):
        return self.tensors[name].type.tensor_type.elem_type

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def set_input_shape(self, name, shape):
        assert self.shape in (None, shape), "a captured graph holds the earlier shape"
        self.shape = shape
        return self.least_batch <= shape[0] <= self.largest_batch

    def execute_async_v3(self, stream):
        """As in TensorRT, a plugin's `enqueue` is called now, and so also under a capture."""
        assert self.has_memory
        bound = {name: array[: self.shape[0]] for name, array in self.pinned.items()}
        values, submit = {"images": bound["images"]}, self.trt.submit
        names = [each.name for each in self.model.graph.output]

        def run_whole():  # also other tools' graphs, which our CPU backend does not take
            session = open_session(self.model, optimise=False, threads=1)
            values.update(zip(names, session.run(names, {"images": values["images"]}), strict=True))

        def finish():
            outputs = {name: values[name] for name in names}
            self.trt.spoil({each.kind for each in self.layers.values()}, outputs)
            for name, value in outputs.items():
                bound[name][:] = value

        images = bound["images"]
        Download(images.ctypes.data, self.addresses["images"], images.nbytes).enqueue(stream)
        for plugins, nodes in itertools.groupby(self.model.graph.node, is_plugin):
            for node in nodes if plugins else ():
                self.layers[node.name].enqueue(values, self.shape[0], stream)
            if not plugins:
                part = partial(run_nodes, self.model, list(nodes), values)
                submit(part if self.layers else run_whole, stream)
        submit(finish, stream)
        for name in names:
            Upload(self.addresses[name], bound[name].ctypes.data, bound[name].nbytes).enqueue(
                stream
            )
        if self.profiler:  # TensorRT then waits for the stream, which fails under a capture
            call(driver().cuStreamSynchronize, stream)
            for at, node in enumerate(self.model.graph.node, 1):
                self.profiler.report_layer_time(node.name, at / 1000)
        return not self.trt.runs_fail


class PluginLayer:
    """Takes a plugin through its life: made, asked, serialised, made again and run."""

    def __init__(self, engine, node):
        trt, model, self.node = engine.trt, engine.model, node
        self.submit, constants = trt.submit, {each.name: each for each in model.graph.initializer}
        settings = attributes(node)
        assert settings["plugin_namespace"].decode() == trt.creator.plugin_namespace
        fields = [
            trt.PluginField(each.name, np.int32([settings[each.name]]), 5)
            for each in trt.creator.field_names
        ]
        made = trt.creator.create_plugin(node.name, fields, "build").clone()
        built, count = made.get_capability_interface("build"), len(node.input)
        self.memory = {}
        for name in (*node.input, *node.output):
            if name in constants:
                stored = onnx.numpy_helper.to_array(constants[name])
                self.memory[name] = engine.poisoned(stored.shape, stored.dtype.name)
                self.memory[name][:] = stored
            else:
                port = port_of(model, name)
                self.memory[name] = engine.poisoned((engine.largest_batch, *port.shape), port.dtype)
        shapes = [list(each.shape) for each in self.memory.values()]
        types = {"int32": "INT32", "float16": "HALF", "float32": "FLOAT"}
        kinds = [trt.DataType[types[each.dtype.name]] for each in self.memory.values()]
        assert built.num_outputs == len(node.output)
        assert built.get_output_data_types(kinds[:count]) == kinds[count:]
        assert (
            built.get_output_shapes(shapes[:count], [], Namespace(constant=int)) == shapes[count:]
        )
        for at, (name, kind) in enumerate(zip(self.memory, kinds, strict=True)):
            (layout,) = (
                each
                for each in trt.TensorFormat
                if built.supports_format_combination(
                    at, [Namespace(desc=Namespace(type=kind, format=each))] * len(kinds), count
                )
            )
            if layout.name == "HWC8":  # the same shape, over channel-last memory in eights
                assert kind.name == "HALF"
                batch, channels, *size = shapes[at]
                padded = engine.poisoned((batch, *size, -(-channels // 8) * 8), "float16")
                self.memory[name] = padded[..., :channels].transpose(0, 3, 1, 2)
        ends = [Namespace(max=each) for each in shapes]
        built.configure_plugin(ends[:count], ends[count:])
        size = built.get_workspace_size(ends[:count], ends[count:])
        self.workspace = engine.poisoned((max(1, size),), "uint8")
        again = trt.creator.create_plugin(node.name, built.get_fields_to_serialize(), "runtime")
        self.plugin = again.attach_to_context(None).get_capability_interface("runtime")
        self.plugin.set_tactic(0)
        self.kind = self.plugin.loaded.plan.kind
        self.variables = [name for name in node.input if name not in constants]

    def enqueue(self, values, batch, stream):
        def take_inputs():
            self.workspace.fill(0xFF)
            for name in self.variables:
                self.memory[name][:batch] = values[name]

        def give_outputs():
            values.update({name: self.memory[name][:batch].copy() for name in self.node.output})

        sides = (self.node.input, self.node.output)
        described = [
            [Namespace(dims=(batch, *self.memory[name].shape[1:])) for name in side]
            for side in sides
        ]
        pointers = [[on_gpu(self.memory[name]) for name in side] for side in sides]
        self.submit(take_inputs, stream)
        self.plugin.on_shape_change(*described)
        try:
            self.plugin.enqueue(*described, *pointers, on_gpu(self.workspace), stream)
        except Exception as error:  # TensorRT only prints it
            print(error)
        self.submit(give_outputs, stream)
