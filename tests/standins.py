"""Stand-ins for TensorRT, pycuda and the CUDA driver.

They keep the rules that the real ones document, and compute for real: standard nodes on ONNX
Runtime, and the product's plugin and launcher in Triton's interpreter.
"""

import ctypes
import enum
import threading
from types import SimpleNamespace as Namespace

import numpy as np
import onnx
from hybrid import run_hybrid
from interpreter import InterpretedLauncher

from tokenrt.backends.cpu import open_session
from tokenrt.kernels.plan import Launch
from tokenrt.trt import plugin

Status = enum.IntEnum("Status", {"CUDA_SUCCESS": 0, "CUDA_ERROR_INVALID_VALUE": 1})
OK = Status.CUDA_SUCCESS


def view(address, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_byte * size).from_address(address), dtype).reshape(shape)


class Cuda:
    """The driver. Work on a stream runs at once, or is recorded during a capture."""

    CUstream = int
    CUfunction_attribute = Namespace(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES=8)
    CUstreamCaptureMode = Namespace(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL=1)

    def __init__(self, kernels_by_image):
        self.kernels, self.captured, self.replays = kernels_by_image, None, 0
        self.current = threading.local()
        self.refuse_launches = False

    def submit(self, work):
        assert getattr(self.current, "depth", 0), "no context is current on this thread"
        self.captured.append(work) if self.captured is not None else work()

    def cuModuleLoadData(self, image):
        assert self.captured is None
        return OK, self.kernels[image]

    def cuModuleGetFunction(self, kernel, name):
        assert name.decode() == kernel.function
        return OK, kernel

    def cuFuncSetAttribute(self, *arguments):
        return (OK,)

    def cuLaunchKernel(self, kernel, x, y, batch, threads, *rest):
        if self.refuse_launches:
            return (Status.CUDA_ERROR_INVALID_VALUE,)
        assert threads == 32 * kernel.warps
        count = sum(dtype is not None for dtype in kernel.pointers.values())
        values = [int(view(int(at), (), np.uint64)) for at in view(rest[-2], count + 2, np.uint64)]
        assert values[count:] == [0, 0]
        launch, addresses = (
            Launch(kernel.name, (x, y), values[:count]),
            Namespace(resolve=lambda at, _: at),
        )
        InterpretedLauncher([kernel]).launch(launch, addresses, batch)
        return (OK,)

    def cuStreamBeginCapture(self, stream, mode):
        self.captured = []
        return (OK,)

    def cuStreamEndCapture(self, stream):
        graph, self.captured = self.captured, None
        return OK, graph

    def cuGraphInstantiate(self, graph, flags):
        return OK, list(graph)

    def cuGraphDestroy(self, graph):
        graph.clear()
        return (OK,)

    cuGraphExecDestroy = cuGraphDestroy

    def cuGraphLaunch(self, graph, stream):
        self.replays += 1
        for work in graph:
            self.submit(work)
        return (OK,)


def make_pycuda(cuda):
    class Allocation:
        def __init__(self, size):
            self.memory = np.zeros(size, np.uint8)

        def __int__(self):
            return self.memory.ctypes.data

    def move(by):
        cuda.current.depth = getattr(cuda.current, "depth", 0) + by

    def on_device(allocation, like):
        return view(int(allocation), like.shape, like.dtype)

    pycuda = Namespace(
        Error=type("Error", (Exception,), {}),
        Context=Namespace(pop=lambda: move(-1)),
        Stream=lambda: Namespace(handle=7, synchronize=lambda: None),
        pagelocked_empty=np.empty,
        mem_alloc=Allocation,
        memcpy_htod_async=lambda to, host, _: cuda.submit(
            lambda: np.copyto(on_device(to, host), host)
        ),
        memcpy_dtoh_async=lambda host, of, _: cuda.submit(
            lambda: np.copyto(host, on_device(of, host))
        ),
    )
    return pycuda, Namespace(push=lambda: move(1))


class TensorRT:
    """A plan is the ONNX model. `spoil` may change the outputs of a run with these plugins."""

    __version__ = "10.3.0"
    DataType = enum.Enum("DataType", "HALF INT32")
    TensorFormat = enum.Enum("TensorFormat", "LINEAR HWC8")
    PluginFieldType = Namespace(INT32=5)
    NetworkDefinitionCreationFlag = Namespace(STRONGLY_TYPED=1)
    BuilderFlag = Namespace(TF32=7)
    ILogger = type("ILogger", (), {})
    LayerInformationFormat = Namespace(ONELINE=0)
    PluginFieldCollection = list
    nptype = staticmethod(onnx.helper.tensor_dtype_to_np_dtype)

    def __init__(self, cuda):
        self.cuda, self.builds, self.runs_fail = cuda, 0, False
        self.refused_ops, self.spoil = set(), lambda kinds, outputs: None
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
            network.get_input = lambda _: Namespace(
                name="images", shape=shape_of(model.graph.input[0])
            )
            return not self.refused_ops & {node.op_type for node in model.graph.node}

        return Namespace(parse=parse, num_errors=1, get_error=lambda _: "an op is refused")

    def Builder(self, logger):
        def build(network, config):
            assert (network.flags, config.cleared) == (2, [7])
            self.builds += 1
            return network.model.SerializeToString()

        cache, cleared = Namespace(serialize=lambda: b"timings"), []
        config = Namespace(
            cleared=cleared,
            clear_flag=cleared.append,
            add_optimization_profile=lambda _: 0,
            create_timing_cache=lambda _: cache,
            set_timing_cache=lambda *_: True,
            get_timing_cache=lambda: cache,
        )
        return Namespace(
            create_network=lambda flags: Namespace(flags=flags),
            create_builder_config=lambda: config,
            create_optimization_profile=lambda: Namespace(set_shape=lambda *_: None),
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
    """Also its own execution context."""

    def __init__(self, trt, model):
        self.trt, self.model, self.addresses = trt, model, {}
        self.tensors = {each.name: each for each in (*model.graph.input, *model.graph.output)}
        self.num_io_tensors, self.get_tensor_name = (
            len(self.tensors),
            list(self.tensors).__getitem__,
        )
        self.num_layers = len(model.graph.node)
        self.constants = {each.name: each for each in model.graph.initializer}

    def create_execution_context(self):
        return self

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
        self.shape = shape
        return True

    def execute_async_v3(self, stream):
        images = view(
            self.addresses["images"], self.shape, self.trt.nptype(self.get_tensor_dtype("images"))
        )

        def work():
            self.kinds = set()
            if any(map(is_plugin, self.model.graph.node)):
                outputs = run_hybrid(self.model, images, is_plugin, self.run_plugin)
            else:  # also other tools' graphs, which our CPU backend does not take
                names = [each.name for each in self.model.graph.output]
                session = open_session(self.model, optimise=False, threads=1)
                outputs = dict(zip(names, session.run(names, {"images": images}), strict=True))
            self.trt.spoil(self.kinds, outputs)
            for name, value in outputs.items():
                view(
                    self.addresses[name], value.shape, self.trt.nptype(self.get_tensor_dtype(name))
                )[:] = value

        self.trt.cuda.submit(work)
        return not self.trt.runs_fail

    def run_plugin(self, node, values):
        trt, settings = (
            self.trt,
            {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute},
        )
        assert settings["plugin_namespace"].decode() == trt.creator.plugin_namespace
        fields = [
            trt.PluginField(each.name, np.int32([settings[each.name]]), 5)
            for each in trt.creator.field_names
        ]
        built = trt.creator.create_plugin(node.name, fields, "build").clone()
        inputs = [
            values[n] if n in values else onnx.numpy_helper.to_array(self.constants[n])
            for n in node.input
        ]
        (shape,) = built.get_output_shapes(
            [each.shape for each in inputs], [], Namespace(constant=int)
        )
        tensors = [*inputs, np.full(shape, np.nan, np.float16)]
        stored = []
        for at, tensor in enumerate(tensors):
            kind = trt.DataType.INT32 if tensor.dtype == np.int32 else trt.DataType.HALF
            offers = {
                layout: [Namespace(desc=Namespace(type=kind, format=layout))] * len(tensors)
                for layout in trt.TensorFormat
            }
            (layout,) = (
                each
                for each in offers
                if built.supports_format_combination(at, offers[each], len(inputs))
            )
            stored.append(
                np.ascontiguousarray(
                    tensor.transpose(0, 2, 3, 1) if layout.name == "HWC8" else tensor
                )
            )
        workspace = np.empty(
            built.get_workspace_size([Namespace(max=inputs[0].shape)], []), np.uint8
        )
        running = trt.creator.create_plugin(node.name, built.get_fields_to_serialize(), "runtime")
        running.set_tactic(built.get_valid_tactics()[-1])
        pointers = [each.ctypes.data for each in stored]
        descriptions = [Namespace(dims=each.shape) for each in inputs]
        try:
            running.attach_to_context(None).enqueue(
                descriptions, [], pointers[:-1], pointers[-1:], workspace.ctypes.data, 7
            )
        except Exception as error:  # TensorRT only prints it
            print(error)
        self.kinds.add(running.loaded.plan.kind)
        return stored[-1].transpose(0, 3, 1, 2) if len(shape) == 4 else stored[-1]
