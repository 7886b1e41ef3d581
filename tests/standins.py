"""Stand-ins for TensorRT, pycuda and the CUDA driver.

They keep the rules that the real ones document, and compute for real: standard nodes on ONNX
Runtime, and the product's plugin and launcher in Triton's interpreter.
"""

import copy
import ctypes
import enum
import itertools
import threading
from functools import partial
from types import SimpleNamespace as Namespace

import numpy as np
import onnx
from hybrid import run_nodes

from tokenrt.backends.cpu import open_session
from tokenrt.fused import port_of
from tokenrt.kernels.plan import Launch
from tokenrt.plugins.interpreter import InterpretedLauncher, poisoned
from tokenrt.trt import plugin

Status = enum.IntEnum(
    "Status", {"CUDA_SUCCESS": 0, "CUDA_ERROR_INVALID_VALUE": 1, "CUDA_ERROR_ILLEGAL_ADDRESS": 700}
)
OK = Status.CUDA_SUCCESS
STREAM = 7  # the benchmarks' own
INTERPRETING = threading.RLock()  # the interpreter runs one kernel at a time


def view(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_byte * size).from_address(address), dtype).reshape(shape)


class Cuda:
    """The driver. Work on the stream waits until it is synchronised, or is recorded in a capture.

    Its clock moves by `cost(kernel, early)` for each launch. Replays that are queued behind each
    other are being timed, and compute nothing, since the interpreter is slow.
    """

    CUstream = int
    CUfunction_attribute = Namespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8)
    CUstreamCaptureMode = Namespace(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=1)
    CUlaunchAttributeID = Namespace(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION=6)

    def __init__(self):
        self.cubins, self.kernels = {}, {}  # by image, and by name
        self.queues, self.captures, self.replays, self.launched = {STREAM: []}, {}, 0, []
        self.graphs, self.uploads, self.replaying = 0, [], set()
        self.current, self.clock, self.timing, self.faulted = threading.local(), 0.0, False, False
        self.version, self.refuse_launches = 12060, False
        self.cost, self.faults, self.idles = lambda kernel, early: 1.0, set(), set()

    def CUlaunchConfig(self):
        return Namespace(attrs=[], numAttrs=0)

    def CUlaunchAttribute(self):
        return Namespace(value=Namespace())

    def needs_context(self):
        assert getattr(self.current, "depth", 0), "no context is current on this thread"

    def not_under_capture(self):
        self.needs_context()
        assert not getattr(self.current, "captures", False), "this call would spoil the capture"

    def new_stream(self):
        self.queues[handle := STREAM + len(self.queues)] = []
        return Namespace(handle=handle)

    def submit(self, work, stream):
        self.needs_context()
        self.captures.get(stream, self.queues[stream]).append(work)

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuModuleLoadData(self, image):
        self.not_under_capture()
        return OK, Namespace(cubin=self.cubins[image], shared_limit=48 * 1024)

    def cuModuleGetFunction(self, module, name):
        assert name.decode() == module.cubin.entry
        return OK, module

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8
        function.shared_limit = value
        return (OK,)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        cubin = function.cubin
        if self.refuse_launches:
            return (Status.CUDA_ERROR_INVALID_VALUE,)
        assert (config.blockDimX, config.blockDimY, config.blockDimZ) == (cubin.threads, 1, 1)
        assert config.sharedMemBytes == cubin.shared_bytes <= function.shared_limit
        assert config.numAttrs == len(config.attrs)
        assert not config.attrs or (cubin.sm >= 90 and self.version >= 12030)
        grid = (config.gridDimX, config.gridDimY, config.gridDimZ)
        assert min(grid) > 0 and max(grid[1:]) <= 65535
        kernel = self.kernels[cubin.kernel]
        count = sum(kind is not None for kind in kernel.parameters.values())
        places = view(parameters, count + 2, np.uint64)
        values = [int(view(int(at), (), np.uint64)) for at in places]
        assert values[count:] == [0, 0]
        overlaps = any(each.value.programmaticStreamSerializationAllowed for each in config.attrs)
        self.launched.append(Namespace(kernel=kernel, grid=grid, values=values, overlaps=overlaps))
        self.submit(partial(self.execute, kernel, grid, values[:count]), config.hStream)
        return (OK,)

    def execute(self, kernel, grid, values):
        self.clock += self.cost(kernel, values[-1])
        self.faulted |= kernel.name in self.faults
        if not self.timing and kernel.name not in self.idles:
            InterpretedLauncher([kernel]).launch(Launch(kernel.name, (), ()), grid, values)

    def cuStreamSynchronize(self, stream):
        self.not_under_capture()
        with INTERPRETING:
            while self.queues[stream]:
                self.queues[stream].pop(0)()
            self.timing = self.timing and stream not in self.replaying
            self.replaying.discard(stream)
        return (Status.CUDA_ERROR_ILLEGAL_ADDRESS if self.faulted else OK,)

    def cuStreamBeginCapture(self, stream, mode):
        self.not_under_capture()
        self.captures[stream], self.current.captures = [], True
        return (OK,)

    def cuStreamEndCapture(self, stream):
        self.graphs, self.current.captures = self.graphs + 1, False
        return OK, self.captures.pop(stream)

    def cuGraphInstantiate(self, graph, flags):
        return OK, list(graph)

    def cuGraphDestroy(self, graph):
        graph.clear()
        return (OK,)

    cuGraphExecDestroy = cuGraphDestroy

    def cuGraphLaunch(self, graph, stream):
        self.replays, self.timing = self.replays + 1, stream in self.replaying
        self.replaying.add(stream)
        for work in graph:
            self.submit(work, stream)
        return (OK,)


def make_pycuda(cuda):
    class Allocation:
        def __init__(self, size):
            cuda.not_under_capture()
            assert size > 0
            self.memory = np.zeros(size, np.uint8)

        def __int__(self):
            return self.memory.ctypes.data

        def like(self, array):
            return self.memory[: array.nbytes].view(array.dtype).reshape(array.shape)

    def move(by):
        cuda.current.depth = getattr(cuda.current, "depth", 0) + by

    def copy_now(to, of):
        cuda.not_under_capture()
        np.copyto(to, of)

    def copy_later(to, of, stream):
        cuda.submit(partial(np.copyto, to, of), stream.handle)

    def upload(to, host, stream):
        cuda.uploads.append(host.nbytes)
        is_address = isinstance(to, int)
        copy_later(view(to, host.shape, host.dtype) if is_address else to.like(host), host, stream)

    class Mapped(bytearray):
        def get_device_pointer(self):
            return np.frombuffer(self, np.uint8).ctypes.data

    def pinned(shape, dtype, mem_flags=0):
        cuda.not_under_capture()
        return np.ndarray(shape, dtype, Mapped(shape) if mem_flags == 2 else None)

    pycuda = Namespace(
        Error=type("Error", (Exception,), {}),
        Context=Namespace(pop=lambda: move(-1), synchronize=cuda.not_under_capture),
        Stream=cuda.new_stream,
        host_alloc_flags=Namespace(DEVICEMAP=2),
        pagelocked_empty=pinned,
        memcpy_dtod_async=lambda to, of, size, stream: copy_later(
            view(to, size, np.uint8), view(of, size, np.uint8), stream
        ),
        mem_alloc=Allocation,
        memset_d8=lambda to, value, size: copy_now(to.memory[:size], np.uint8(value)),
        memcpy_htod=lambda to, host: copy_now(to.like(host), host),
        memcpy_dtoh=lambda host, of: copy_now(host, of.like(host)),
        memcpy_htod_async=upload,
        memcpy_dtoh_async=lambda host, of, stream: copy_later(host, of.like(host), stream),
    )
    return pycuda, Namespace(push=lambda: move(1))


class TensorRT:
    """A plan is the ONNX model. `spoil` may change the outputs of a run with these plugins."""

    __version__ = "10.3.0"
    DataType = enum.Enum("DataType", "HALF FLOAT INT32")
    TensorFormat = enum.Enum("TensorFormat", "LINEAR HWC8")
    PluginFieldType = Namespace(INT32=5)
    NetworkDefinitionCreationFlag = Namespace(STRONGLY_TYPED=1)
    BuilderFlag = Namespace(TF32=7)
    ILogger = type("ILogger", (), {})
    LayerInformationFormat = Namespace(ONELINE=0)
    PluginFieldCollection = list
    ExecutionContextAllocationStrategy = Namespace(USER_MANAGED=2)
    nptype = staticmethod(onnx.helper.tensor_dtype_to_np_dtype)

    def __init__(self, cuda):
        self.cuda, self.builds, self.runs_fail, self.has_tf32 = cuda, 0, False, True
        self.refused_ops, self.spoil = set(), lambda kinds, outputs: None
        self.timings_read = []
        for name in ("V3", "V3OneCore", "V3OneBuild", "V3OneRuntime", "CreatorV3One"):
            setattr(self, f"IPlugin{name}", type(name, (), {}))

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
            assert (network.flags, config.cleared) == (2, [7] * self.has_tf32)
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

    device_memory_size_v2, has_memory = 512, False

    def __init__(self, trt, model):
        self.trt, self.model, self.addresses = trt, model, {}
        self.least_batch, self.largest_batch = map(int, model.doc_string.split())
        self.tensors = {each.name: each for each in (*model.graph.input, *model.graph.output)}
        self.num_io_tensors, self.get_tensor_name = (
            len(self.tensors),
            list(self.tensors).__getitem__,
        )
        self.num_layers = len(model.graph.node)
        self.layers = {
            node.name: PluginLayer(self, node) for node in model.graph.node if is_plugin(node)
        }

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

    def bound(self, name, shape):
        return view(self.addresses[name], shape, self.trt.nptype(self.get_tensor_dtype(name)))

    def execute_async_v3(self, stream):
        """As in TensorRT, a plugin's `enqueue` is called now, and so also under a capture."""
        assert self.has_memory
        values, submit = {"images": self.bound("images", self.shape)}, self.trt.cuda.submit
        names = [each.name for each in self.model.graph.output]

        def run_whole():  # also other tools' graphs, which our CPU backend does not take
            session = open_session(self.model, optimise=False, threads=1)
            values.update(zip(names, session.run(names, {"images": values["images"]}), strict=True))

        def finish():
            outputs = {name: values[name] for name in names}
            self.trt.spoil({each.kind for each in self.layers.values()}, outputs)
            for name, value in outputs.items():
                self.bound(name, value.shape)[:] = value

        for plugins, nodes in itertools.groupby(self.model.graph.node, is_plugin):
            for node in nodes if plugins else ():
                self.layers[node.name].enqueue(values, self.shape[0], stream)
            if not plugins:
                part = partial(run_nodes, self.model, list(nodes), values)
                submit(part if self.layers else run_whole, stream)
        submit(finish, stream)
        return not self.trt.runs_fail


class PluginLayer:
    """Takes a plugin through its life: made, asked, serialised, made again and run."""

    def __init__(self, engine, node):
        trt, model, self.node = engine.trt, engine.model, node
        self.cuda, constants = trt.cuda, {each.name: each for each in model.graph.initializer}
        settings = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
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
                self.memory[name] = onnx.numpy_helper.to_array(constants[name])
            else:
                port = port_of(model, name)
                self.memory[name] = poisoned((engine.largest_batch, *port.shape), port.dtype)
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
                padded = poisoned((batch, *size, -(-channels // 8) * 8), "float16")
                self.memory[name] = padded[..., :channels].transpose(0, 3, 1, 2)
        ends = [Namespace(max=each) for each in shapes]
        built.configure_plugin(ends[:count], ends[count:])
        self.workspace = np.empty(built.get_workspace_size(ends[:count], ends[count:]), np.uint8)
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
        pointers = [[self.memory[name].ctypes.data for name in side] for side in sides]
        self.cuda.submit(take_inputs, stream)
        self.plugin.on_shape_change(*described)
        try:
            self.plugin.enqueue(*described, *pointers, self.workspace.ctypes.data, stream)
        except Exception as error:  # TensorRT only prints it
            print(error)
        self.cuda.submit(give_outputs, stream)
