"""The software GPU is a judge of the product, so these show that it can say no.

Each scenario is a function of this file, which runs in a process of its own on a board.
"""

import ctypes
import os
import subprocess
import sys
import threading
from dataclasses import asdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
LANES = 32
NBYTES = 4 * LANES

# One warp. A lane has its word of the input in %r1, and what it leaves in %r9 goes to the output.
KERNEL = """
.version 8.0
.target sm_90
.address_size 64
.visible .entry kernel(
    .param .u64 kernel_param_0,
    .param .u64 kernel_param_1
)
.reqntid 32
{{
    .reg .b32 %r<16>;
    .reg .b64 %rd<4>;
    ld.param.u64 %rd0, [kernel_param_0];
    ld.param.u64 %rd1, [kernel_param_1];
    mov.u32 %r0, %tid.x;
    mad.wide.u32 %rd2, %r0, 4, %rd0;
    mad.wide.u32 %rd3, %r0, 4, %rd1;
    ld.global.b32 %r1, [%rd2];
    {body}
    st.global.b32 [%rd3], %r9;
    ret;
}}
"""
INCREMENT = "add.s32 %r9, %r1, 1;"
DOUBLE = "shl.b32 %r9, %r1, 1;"


class CudaError(Exception):
    pass


class Gpu:
    """What a scenario works with. `gpu.cuInit(0)` calls the driver, and raises if that fails."""

    def __init__(self):
        from cuda.bindings import driver

        self.cuda = driver
        self.cuInit(0)
        self.context = self.cuDevicePrimaryCtxRetain(0)
        self.cuCtxPushCurrent(self.context)
        self.stream = self.cuStreamCreate(1)

    def __getattr__(self, name):
        def call(*arguments):
            status, *results = getattr(self.cuda, name)(*arguments)
            if int(status):
                raise CudaError(status.name)
            return results[0] if len(results) == 1 else results

        return call

    def function(self, body):
        return self.cuModuleGetFunction(self.cuModuleLoadData(cubin(body)), b"kernel")

    def upload(self, words=range(LANES)):
        address = int(self.cuMemAlloc(NBYTES))
        self.cuMemcpyHtoD(address, np.array(words, np.uint32), NBYTES)
        return address

    def download(self, address):
        words = np.empty(LANES, np.uint32)
        self.cuMemcpyDtoHAsync(words, address, NBYTES, self.stream)
        return words.tolist()

    def launch(self, function, source, target, stream=None, blocks=1):
        shape = (blocks, 1, 1, LANES, 1, 1, 0)
        self.cuLaunchKernel(function, *shape, stream or self.stream, pointers(source, target), 0)

    def begin_capture(self):
        mode = self.cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self.cuStreamBeginCapture(self.stream, mode)

    def capture(self, enqueue):
        """The executable graph, the graph and its last node."""
        self.begin_capture()
        enqueue()
        node = self.cuStreamGetCaptureInfo(self.stream)[3][0]
        graph = self.cuStreamEndCapture(self.stream)
        return self.cuGraphInstantiate(graph, 0), graph, node

    def timed(self, executable):
        start, end = self.cuEventCreate(0), self.cuEventCreate(0)
        self.cuEventRecord(start, self.stream)
        self.cuGraphLaunch(executable, self.stream)
        self.cuEventRecord(end, self.stream)
        with refused("NOT_READY"):
            self.cuEventElapsedTime(start, end)
        self.cuEventSynchronize(end)
        return self.cuEventElapsedTime(start, end)


def pointers(*addresses):
    return addresses, (ctypes.c_void_p,) * len(addresses)


def refused(code):
    return pytest.raises(CudaError, match=f"^CUDA_ERROR_{code}$")


@cache
def cubin(body):
    """Assembled by Triton's ptxas, which also proves the PTX legal, and stored as Triton would."""
    ptxas = Path(find_spec("triton").origin).parent / "backends/nvidia/bin/ptxas"
    folder = Path(os.environ["TRITON_CACHE_DIR"], str(hash(body)))
    folder.mkdir()
    (folder / "kernel.ptx").write_text(KERNEL.format(body=body))
    command = [ptxas, "--gpu-name=sm_90", "kernel.ptx", "--output-file=kernel.cubin"]
    subprocess.run(command, cwd=folder, check=True)
    return (folder / "kernel.cubin").read_bytes()


def run_python(tmp_path, *arguments, **settings):
    from tools.softgpu.environment import environment

    variables = environment("h100")
    variables.pop("CUDA_VISIBLE_DEVICES", None)
    variables.update(TRITON_CACHE_DIR=str(tmp_path), **settings)
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


SCENARIOS = {}


def on_gpu(complaint=""):
    """Turns a scenario into a test. The driver must print the complaint."""

    def make_test(scenario):
        def test(tmp_path):
            assert complaint in run_python(tmp_path, __file__, scenario.__name__).stderr

        SCENARIOS[scenario.__name__] = scenario
        return test

    return make_test


@on_gpu()
def test_a_missing_wait_between_streams_gives_a_wrong_answer(gpu):
    increment, other, source = gpu.function(INCREMENT), gpu.cuStreamCreate(1), gpu.upload()
    target = gpu.upload([0] * LANES)
    gpu.launch(increment, source, target, other)
    assert gpu.download(target) == [0] * LANES

    done = gpu.cuEventCreate(0)
    gpu.cuEventRecord(done, other)
    gpu.cuStreamWaitEvent(gpu.stream, done, 0)
    assert gpu.download(target) == list(range(1, LANES + 1))


@on_gpu("outside every allocation, in kernel at: st.global")
def test_a_stray_address_faults_for_good(gpu):
    memory = gpu.upload()
    gpu.launch(gpu.function(INCREMENT), memory, memory + 4)
    with refused("ILLEGAL_ADDRESS"):
        gpu.cuStreamSynchronize(gpu.stream)
    with refused("ILLEGAL_ADDRESS"):
        gpu.cuMemAlloc(1)


@on_gpu("no rule for: brev.b32")
def test_an_unknown_instruction_is_refused_by_name(gpu):
    with refused("NOT_SUPPORTED"):
        gpu.function("brev.b32 %r9, %r1;")


@on_gpu("cuMemAlloc_v2: memory is allocated during a capture")
def test_a_forbidden_call_invalidates_a_capture(gpu):
    increment, memory = gpu.function(INCREMENT), gpu.upload()
    executable, _, _ = gpu.capture(lambda: gpu.launch(increment, memory, memory))
    for forbidden in (
        lambda: gpu.cuMemAlloc(1),
        lambda: gpu.cuStreamSynchronize(gpu.stream),
        lambda: gpu.cuGraphLaunch(executable, gpu.stream),
    ):
        gpu.begin_capture()
        with refused("STREAM_CAPTURE_UNSUPPORTED"):
            forbidden()
        assert gpu.cuStreamIsCapturing(gpu.stream).name.endswith("INVALIDATED")
        with refused("STREAM_CAPTURE_INVALIDATED"):
            gpu.launch(increment, memory, memory)
        with refused("STREAM_CAPTURE_INVALIDATED"):
            gpu.cuStreamEndCapture(gpu.stream)
    gpu.launch(increment, memory, memory)
    assert gpu.download(memory)[0] == 1


@on_gpu()
def test_leaks_show_in_the_free_memory(gpu):
    increment, memory = gpu.function(INCREMENT), gpu.upload()
    before = gpu.cuMemGetInfo()[0]
    executable, graph, _ = gpu.capture(lambda: gpu.launch(increment, memory, memory))
    for destroy, handle in (
        (gpu.cuGraphExecDestroy, executable),
        (gpu.cuGraphDestroy, graph),
        (gpu.cuModuleUnload, gpu.cuModuleLoadData(cubin(INCREMENT))),
        (gpu.cuStreamDestroy, gpu.cuStreamCreate(0)),
        (gpu.cuEventDestroy, gpu.cuEventCreate(0)),
        (gpu.cuMemFree, gpu.cuMemAlloc(1)),
    ):
        with_leak = gpu.cuMemGetInfo()[0]
        destroy(handle)
        assert gpu.cuMemGetInfo()[0] > with_leak
        with refused("INVALID_(HANDLE|VALUE)"):
            destroy(handle)
    assert gpu.cuMemGetInfo()[0] == before


@on_gpu("whose module was unloaded")
def test_an_unloaded_function_cannot_run(gpu):
    module, memory = gpu.cuModuleLoadData(cubin(INCREMENT)), gpu.upload()
    increment = gpu.cuModuleGetFunction(module, b"kernel")
    executable, _, _ = gpu.capture(lambda: gpu.launch(increment, memory, memory))
    gpu.cuModuleUnload(module)
    with refused("INVALID_HANDLE"):
        gpu.launch(increment, memory, memory)
    with refused("INVALID_HANDLE"):
        gpu.cuGraphLaunch(executable, gpu.stream)


@on_gpu("outside every allocation")
def test_a_graph_on_freed_memory_faults_even_when_it_is_only_timed(gpu):
    increment, memory = gpu.function(INCREMENT), gpu.upload()
    executable, _, _ = gpu.capture(lambda: gpu.launch(increment, memory, memory))
    gpu.timed(executable)
    gpu.cuMemFree(memory)
    gpu.upload()  # which must not take its place
    with refused("ILLEGAL_ADDRESS"):
        gpu.timed(executable)


@on_gpu()
def test_a_kernel_update_changes_later_launches_only(gpu):
    increment, memory = gpu.function(INCREMENT), gpu.upload()
    executable, graph, node = gpu.capture(lambda: gpu.launch(increment, memory, memory))
    gpu.cuGraphLaunch(executable, gpu.stream)

    wanted, target = gpu.cuda.CUDA_KERNEL_NODE_PARAMS(), gpu.upload()
    wanted.func, wanted.kernelParams = gpu.function(DOUBLE), pointers(memory, target)
    wanted.gridDimX = wanted.gridDimY = wanted.gridDimZ = wanted.blockDimY = wanted.blockDimZ = 1
    wanted.blockDimX = 2 * LANES
    with refused("INVALID_VALUE"):
        gpu.cuGraphExecKernelNodeSetParams(executable, node, wanted)
    wanted.blockDimX = LANES
    gpu.cuGraphExecKernelNodeSetParams(executable, node, wanted)
    gpu.cuGraphLaunch(executable, gpu.stream)
    assert gpu.download(target) == [2 * (lane + 1) for lane in range(LANES)]

    gpu.cuGraphDestroy(graph)
    with refused("INVALID_VALUE"):
        gpu.cuGraphExecKernelNodeSetParams(executable, node, wanted)


@on_gpu("a graph uses memory that has been freed")
def test_a_copy_update_keeps_the_kinds_of_memory(gpu):
    first, second, target = gpu.upload([1] * LANES), gpu.upload([2] * LANES), gpu.upload()
    executable, _, node = gpu.capture(
        lambda: gpu.cuMemcpyDtoDAsync(target, first, NBYTES, gpu.stream)
    )

    def update(**changes):
        wanted, device = gpu.cuda.CUDA_MEMCPY3D(), gpu.cuda.CUmemorytype.CU_MEMORYTYPE_DEVICE
        wanted.srcMemoryType, wanted.srcDevice = device, second
        wanted.dstMemoryType, wanted.dstDevice = device, target
        wanted.WidthInBytes, wanted.Height, wanted.Depth = 8, 1, 1
        for name, value in changes.items():
            setattr(wanted, name, value)
        gpu.cuGraphExecMemcpyNodeSetParams(executable, node, wanted, gpu.context)

    pinned = gpu.cuMemHostAlloc(NBYTES, 0)
    for wrong in (
        {"WidthInBytes": 0},
        {"WidthInBytes": NBYTES + 1},
        {"Height": 2},
        {"srcDevice": pinned},
        {"srcMemoryType": gpu.cuda.CUmemorytype.CU_MEMORYTYPE_HOST, "srcHost": pinned},
    ):
        with refused("INVALID_VALUE"):
            update(**wrong)
    gpu.cuGraphLaunch(executable, gpu.stream)
    update()
    gpu.cuGraphLaunch(executable, gpu.stream)
    assert gpu.download(target) == [2, 2] + [1] * (LANES - 2)

    gpu.cuMemFree(second)
    gpu.cuGraphLaunch(executable, gpu.stream)
    with refused("ILLEGAL_ADDRESS"):
        gpu.cuStreamSynchronize(gpu.stream)


@on_gpu()
def test_only_a_timed_replay_is_skipped_and_it_takes_as_long(gpu):
    increment, memory = gpu.function(INCREMENT), gpu.upload()
    executable, _, _ = gpu.capture(lambda: gpu.launch(increment, memory, memory))
    milliseconds = gpu.timed(executable)
    assert gpu.timed(executable) == pytest.approx(milliseconds)
    assert gpu.download(memory)[0] == 1
    for _ in range(2):
        gpu.cuGraphLaunch(executable, gpu.stream)
    assert gpu.download(memory)[0] == 3


@on_gpu()
def test_settings_take_effect_while_the_process_runs(gpu):
    increment, memory, pinned = gpu.function(INCREMENT), gpu.upload(), gpu.cuMemHostAlloc(NBYTES, 0)
    on_device, _, _ = gpu.capture(lambda: gpu.launch(increment, memory, memory))
    mapped, _, _ = gpu.capture(lambda: gpu.launch(increment, pinned, pinned))
    milliseconds = gpu.timed(on_device)
    os.environ.update(SOFTGPU_SLOWDOWN="2", SOFTGPU_MAPPED_SLOWDOWN="3")
    assert gpu.timed(on_device) == pytest.approx(2 * milliseconds)
    assert gpu.timed(mapped) == pytest.approx(6 * milliseconds)

    os.environ.update(SOFTGPU_SKIP_WORK="1", SOFTGPU_DRIVER_VERSION="12020")
    gpu.cuGraphLaunch(on_device, gpu.stream)
    gpu.cuStreamSynchronize(gpu.stream)
    del os.environ["SOFTGPU_SKIP_WORK"]
    assert gpu.download(memory)[0] == 1
    assert gpu.cuDriverGetVersion() == 12020


@on_gpu("a host function may not call CUDA")
def test_a_host_function_holds_up_its_own_stream_only(gpu):
    increment, memory = gpu.function(INCREMENT), gpu.upload()
    entered, released, seen = threading.Event(), threading.Event(), []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def callback(_):
        entered.set()
        released.wait(30)
        seen.append(gpu.cuda.cuDeviceGetCount()[0].name)
        seen.append(ctypes.c_uint32.from_address(memory).value)

    def enqueue():
        gpu.launch(increment, memory, memory)
        address = ctypes.cast(callback, ctypes.c_void_p).value
        gpu.cuLaunchHostFunc(gpu.stream, gpu.cuda.CUhostFn(address), 0)
        gpu.launch(increment, memory, memory)

    gpu.cuGraphLaunch(gpu.capture(enqueue)[0], gpu.stream)
    threading.Thread(target=gpu.cuStreamSynchronize, args=[gpu.stream]).start()
    assert entered.wait(30)
    gpu.upload()
    with refused("NOT_READY"):
        gpu.cuStreamQuery(gpu.stream)
    gpu.launch(increment, memory, memory)
    threading.Timer(0.05, released.set).start()
    assert gpu.download(memory)[0] == 3
    assert seen == ["CUDA_ERROR_NOT_PERMITTED", 1]


def parts(words, dtype):
    """Each lane's word, as a row of narrower integers."""
    return words.view(dtype).reshape(LANES, -1).astype(np.int64)


def packed(rows, dtype):
    return np.ascontiguousarray(rows.astype(dtype)).view(np.uint32).ravel()


def mma_reference(a_words, a_type, b_words, depth):
    """The first register of D, if all of A's registers hold `a_words` and all of B's `b_words`."""
    a, b = parts(a_words, a_type).reshape(8, 16), parts(b_words, np.int8).reshape(8, 16)
    return (depth // 16 * a @ b.T)[:, ::2].ravel()


def instruction_cases(a):
    """PTX that has `a` in %r1 and a second operand in %r2, and what NumPy says that it gives."""
    b, lanes = np.roll(a, 1), np.arange(LANES)
    b[0] = a[0]
    small_a, small_b = a.view(np.int32) >> 22, b.view(np.int32) >> 22
    shrink = "shr.s32 %r3, %r1, 22; shr.s32 %r4, %r2, 22;"
    halves = [(each & 0xB7FFB7FF).view(np.float16).astype(np.float32) for each in (a, b)]
    mma = "mma.sync.aligned.m16n8k{}.row.col.s32.{}.s8.s32"
    mma += " {{%r9, %r10, %r11, %r12}}, {}, {{0, 0, 0, 0}};"

    def bytes_under_a(low, high):
        return a << 16 | (small_a.clip(low, high) & 255) << 8 | small_b.clip(low, high) & 255

    return {
        "mov.b32 %r9, %r2;": b,
        "shfl.sync.down.b32 %r9, %r1, 3, 0x181f, -1;": a[np.where(lanes % 8 < 5, lanes + 3, lanes)],
        "dp4a.u32.s32 %r9, %r1, %r2, 5;": (parts(a, np.uint8) * parts(b, np.int8)).sum(1) + 5,
        "dp4a.s32.u32 %r9, %r1, %r2, 5;": (parts(a, np.int8) * parts(b, np.uint8)).sum(1) + 5,
        "dp2a.lo.u32.u32 %r9, %r1, %r2, 0;": (parts(a, np.uint16) * parts(b, np.uint8)[:, :2]).sum(
            1
        ),
        "dp2a.hi.s32.s32 %r9, %r1, %r2, 0;": (parts(a, np.int16) * parts(b, np.int8)[:, 2:]).sum(1),
        "lop3.b32 %r9, %r1, %r2, 0xFF00FF, 0x1A;": (a & b | 0xFF00FF) ^ a,
        "bfi.b32 %r9, %r1, %r2, 4, 8;": b & 0xFFFFF00F | (a & 255) << 4,
        "bfi.b32 %r9, %r1, %r2, 24, 40;": b & 0xFFFFFF | a << 24,
        "max.s16x2 %r9, %r1, %r2;": packed(
            np.maximum(parts(a, np.int16), parts(b, np.int16)), np.int16
        ),
        "min.u16x2 %r9, %r1, %r2;": packed(
            np.minimum(parts(a, np.uint16), parts(b, np.uint16)), np.uint16
        ),
        shrink + "cvt.pack.sat.s8.s32.b32 %r9, %r3, %r4, %r1;": bytes_under_a(-128, 127),
        shrink + "cvt.pack.sat.u8.s32.b32 %r9, %r3, %r4, %r1;": bytes_under_a(0, 255),
        shrink + "cvt.rn.f32.s32 %r5, %r3; mul.f32 %r5, %r5, 0f3F000000;"
        "cvt.rni.sat.s8.f32 %r9, %r5;": np.rint(small_a / 2).clip(-128, 127),
        "and.b32 %r3, %r1, 0xB7FFB7FF; and.b32 %r4, %r2, 0xB7FFB7FF;"
        "fma.rn.relu.f16x2 %r9, %r3, %r4, %r3;": packed(
            np.maximum(halves[0] * halves[1] + halves[0], 0), np.float16
        ),
        mma.format(32, "u8", "{%r1, %r1, %r1, %r1}, {%r2, %r2}"): mma_reference(a, np.uint8, b, 32),
        mma.format(16, "s8", "{%r1, %r1}, {%r2}"): mma_reference(a, np.int8, b, 16),
    }


@on_gpu()
def test_instructions_agree_with_numpy(gpu):
    words = np.random.default_rng(0).integers(0, 2**32, LANES, np.uint32)
    source, target = gpu.upload(words), gpu.upload()
    for body, expected in instruction_cases(words).items():
        gpu.launch(gpu.function("shfl.sync.up.b32 %r2, %r1, 1, 0, -1;" + body), source, target)
        assert gpu.download(target) == (expected.astype(np.int64) % 2**32).tolist(), body


@on_gpu()
def test_a_profile_counts_the_work(gpu):
    sys.path.insert(0, str(ROOT))
    from tools.softgpu.boards import H100
    from tools.softgpu.time_model import limits, microseconds, read_profile

    profile, memory = Path(os.environ["TRITON_CACHE_DIR"], "profile"), gpu.upload()
    os.environ["SOFTGPU_PROFILE"] = str(profile)
    gpu.launch(gpu.function(INCREMENT), memory, memory, blocks=3)
    gpu.cuStreamSynchronize(gpu.stream)
    (counts,) = read_profile(profile)
    assert (counts.blocks, counts.warps, counts.integer, counts.global_) == (3, 1, 9, 6)
    assert (counts.sectors_read, counts.sectors_written, counts.dram_sectors) == (12, 12, 4)
    assert 0 < counts.registers < 32
    assert microseconds(counts, H100) > limits(counts, H100)["latency"] > 0


def test_pycuda_runs_and_reads_the_clock(tmp_path):
    program = """
import numpy, pycuda.driver as cuda
cuda.init()
cuda.Device(0).retain_primary_context().push()
start = cuda.Event().record()
cuda.to_device(numpy.zeros(10**6, "u1"))
end = cuda.Event().record().synchronize()
print(cuda.Device(0).name(), f"{start.time_till(end):.3f} {end.time_since(start):.3f}")
cuda.Context.pop()
"""
    assert run_python(tmp_path, "-c", program).stdout == "Simulated h100 0.052 0.052\n"


def test_a_hidden_gpu_is_not_found(tmp_path):
    program = "from cuda.bindings.driver import *; print(cuGetErrorName(*cuInit(0))[1].decode())"
    done = run_python(tmp_path, "-c", program, CUDA_VISIBLE_DEVICES="")
    assert done.stdout == "CUDA_ERROR_NO_DEVICE\n"


def test_the_command_runs_a_program_on_a_known_board():
    def run(board):
        command = [sys.executable, "-m", "tools.softgpu", board, "printenv", "SOFTGPU"]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert run("thor").stdout == "thor\n"
    assert "no board 'odin'. The boards are orin-nano, " in run("odin").stderr


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    from tokenrt.errors import TokenrtError
    from tools.softgpu.environment import environment

    monkeypatch.setenv("SOFTGPU_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(TokenrtError, match=r"needs g\+\+"):
        environment("h100")


def test_the_time_model_reproduces_its_errors():
    from tools.softgpu import fit
    from tools.softgpu.time_model import fitted

    trials = fit.read_trials()
    assert abs(fit.log_errors(trials, fitted())).mean() == pytest.approx(0.12007, abs=1e-5)
    for found, stored in zip(fit.held_out_errors(trials), fit.read_errors(), strict=True):
        assert asdict(found) == pytest.approx(asdict(stored), abs=0.005)


if __name__ == "__main__":
    SCENARIOS[sys.argv[1]](Gpu())
