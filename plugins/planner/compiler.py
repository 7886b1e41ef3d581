"""Compiles kernels ahead of time, with no GPU."""

import importlib
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cache, partial
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

from tokenrt.bundle.launch_plan import Cubin
from tokenrt.bundle.targets import ARCHITECTURES, ORIN, THOR
from tokenrt.errors import TokenrtError
from tokenrt.plugins.planning import Kernel, tiles
from tokenrt.utils.files import digest
from tokenrt.utils.parallel import cores, in_parallel
from tokenrt.utils.subprocesses import ChildError, in_child

Batch = tuple[Kernel, int, list[int]]  # (kernel, the SM that Triton targets, the SMs to assemble)

TRITON_TYPES = {
    "*float32": "*fp32",
    "*float16": "*fp16",
    "*int8": "*i8",
    "*uint8": "*u8",
    "*int32": "*i32",
    "int32": "i32",
}
TENSOR_MEMORY_COLUMNS = 512
MOST_REGISTERS = 255
MOST_JOBS = 48  # in one process
# These have the same instructions, so Triton runs once, for the Orin, and ptxas for each.
ORIN_FAMILY = (80, 86, ORIN, 89)
ENVIRONMENT = {
    "TRITON_INTERPRET": "0",
    "TRITON_DEFAULT_FP_FUSION": "1",
    "TRITON_DISABLE_LINE_INFO": "1",  # line info would put local paths in the cubins
}


def compile_kernels(
    jobs: Collection[tuple[Kernel, int]], assembled_for: int | None = None
) -> Iterator[tuple[Cubin, bytes]]:
    """Compiles each kernel for its SM, on all cores. Triton's cache makes a repeat quick.

    A kernel that needs more memory than its SM has is left out. With `assembled_for`, each kernel
    keeps its own SM's instructions, but is assembled for that later GPU.
    """
    batches: dict[tuple[str, int], Batch] = {}
    for kernel, sm in jobs:
        source_sm = kernel.compiled_as or (ORIN if sm in ORIN_FAMILY else sm)
        batches.setdefault((kernel.name, source_sm), (kernel, source_sm, []))[2].append(sm)
    # Each process takes two seconds to start, so there are few, with equal shares.
    listed = list(batches.values())
    processes = min(len(listed), cores() * tiles(len(listed), cores() * MOST_JOBS))
    calls = [partial(_compile_all, listed[at::processes], assembled_for) for at in range(processes)]
    try:
        for results in in_parallel(partial(in_child, environment=ENVIRONMENT), calls):
            yield from filter(None, results)
    except ChildError as error:
        raise TokenrtError(f"The kernels did not compile: {error}") from error


def inspect_cubin(image: bytes, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(image)
        command = [str(_tool("cuobjdump")), option, file.name]
        path = {"PATH": str(_tool("nvdisasm").parent)}
        return subprocess.run(command, capture_output=True, text=True, check=True, env=path).stdout


def instructions(image: bytes) -> Counter[str]:
    """Counts the cubin's instructions by opcode, except NOPs."""
    pattern = r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w\s+)?([A-Z0-9_]+)"
    opcodes = re.findall(pattern, inspect_cubin(image, "-sass"))
    return Counter(name for name in opcodes if name != "NOP")


def can_compile(sm: int) -> bool:
    return _ptxas(sm) is not None


@cache
def _ptxas(sm: int) -> Path | None:
    """The oldest ptxas that supports this SM, since a cubin needs a driver as new as its ptxas."""
    for tool in map(_tool, ("ptxas", "ptxas-blackwell")):
        if f"'sm_{sm}'" in subprocess.run([tool, "--help"], capture_output=True, text=True).stdout:
            return tool
    return None


def _tool(name: str) -> Path:
    return Path(str(distribution("triton").locate_file(f"triton/backends/nvidia/bin/{name}")))


def assemble(ptx: str, sm: int) -> bytes:
    """Assembles PTX for `sm`, even if it was generated for another SM.

    The PTX and the cubin are stored together in Triton's cache, like Triton's own results.
    """
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import make_backend
    from triton.runtime.cache import get_cache_manager

    ptx = re.sub(r"\.target sm_\d+(a?)", rf".target sm_{sm}\1", ptx, count=1)
    if sm == THOR:  # PTX supports Thor from version 9.0
        ptx = re.sub(r"\.version 8\.\d", ".version 9.0", ptx, count=1)
    cache = get_cache_manager(digest(ptx, version("triton")))
    if cached := cache.get_file("assembled.cubin"):
        return Path(cached).read_bytes()
    os.environ["TRITON_PTXAS_BLACKWELL_PATH"] = str(_ptxas(sm))
    backend = make_backend(GPUTarget("cuda", sm, 32))
    options = backend.parse_options({"enable_fp_fusion": True})
    image = bytes(backend.make_cubin(ptx, {}, options, sm))
    cache.put(ptx, "assembled.ptx", binary=False)
    cache.put(image, "assembled.cubin")
    return image


def _compile_all(
    batches: list[Batch], assembled_for: int | None
) -> list[tuple[Cubin, bytes] | None]:
    from triton._C.libtriton import passes

    # In Triton 3.9 this pass carries operands round a loop one byte to a register, which on SM 80
    # to 89 costs an INT8 product five shuffles for each of its tensor-core instructions.
    passes.ttgpuir.add_prefetch = _no_pass
    # The reorder pass saves registers by reloading loop-invariant operands from shared memory.
    reorder, results = passes.ttgpuir.add_reorder_instructions, []
    for kernel, source_sm, sms in batches:
        passes.ttgpuir.add_reorder_instructions = _no_pass if kernel.holds_operands else reorder
        results += [_compile(kernel, source_sm, sm, assembled_for or sm) for sm in sms]
    return results


def _no_pass(*_: object) -> None:
    """Stands in for a pass of Triton's that is left out."""


def _compile(kernel: Kernel, source_sm: int, sm: int, runs_on: int) -> tuple[Cubin, bytes] | None:
    # ptxas may spill to keep occupancy up. If it does, compile again allowing every register.
    for register_limit in ({}, {"maxnreg": MOST_REGISTERS}):
        compiled = _run_triton(kernel, source_sm, register_limit)
        is_own = runs_on == source_sm
        image = compiled.asm["cubin"] if is_own else assemble(compiled.asm["ptx"], runs_on)
        usage = inspect_cubin(image, "-res-usage")
        if "STACK:0 " in usage:
            break
    metadata = compiled.metadata
    fits_shared = metadata.shared <= ARCHITECTURES[sm].shared_bytes
    fits_tensor_memory = (metadata.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS
    if not (fits_shared and fits_tensor_memory) or metadata.global_scratch_size:
        return None
    registers = int(re.findall(r"REG:(\d+)", usage)[0])
    threads = 32 * metadata.num_warps
    return Cubin(kernel.name, sm, metadata.name, threads, metadata.shared, registers), image


def _run_triton(kernel: Kernel, sm: int, register_limit: dict[str, int]) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    os.environ["TRITON_PTXAS_BLACKWELL_PATH"] = str(_ptxas(sm))
    function = getattr(importlib.import_module(kernel.module), kernel.function)
    names, constants = function.arg_names, {"SM": sm} | kernel.constants
    if names[: len(kernel.parameters)] != list(kernel.parameters):
        raise ValueError(f"{kernel.function} takes {names}, not {[*kernel.parameters]}")
    types = {name: TRITON_TYPES[kind] for name, kind in kernel.parameters.items() if kind}
    source = ASTSource(
        function,
        {name: types.get(name, "constexpr") for name in names},
        {name: constants.get(name) for name in names if name not in types},
        {(names.index(name),): [["tt.divisibility", 16]] for name in types if "*" in types[name]},
    )
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages}
    return triton.compile(source, GPUTarget("cuda", sm, 32), options | register_limit)
