"""A large GPU standing in for an Orin Nano: its instructions, on 8 multiprocessors."""

import numpy as np
import onnx

from tokenrt.bundle import GRAPH, Bundle
from tokenrt.cuda.gpu import call, driver
from tokenrt.cuda.launcher import Launcher
from tokenrt.cuda.resident import TimedPlan
from tokenrt.plugins.planner.compiler import compile_kernels
from tokenrt.plugins.planner.joining import plan_graph

MULTIPROCESSORS, ORIN = 8, 87


def confined_stream() -> int:
    """A stream of a green context, which shares the primary context's memory and modules."""
    cuda = driver()
    device = call(cuda.cuDeviceGet, 0)
    sm_type = cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    all_sms = call(cuda.cuDeviceGetDevResource, device, sm_type)
    sm_group = call(cuda.cuDevSmResourceSplitByCount, 1, all_sms, 0, MULTIPROCESSORS)[0]
    description = call(cuda.cuDevResourceGenerateDesc, [sm_group], 1)
    flags = cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    context = call(cuda.cuGreenCtxCreate, description, device, flags)
    non_blocking = cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
    return int(call(cuda.cuGreenCtxStreamCreate, context, non_blocking, 0))


def orin_chain(bundle: Bundle, sm: int, images: np.ndarray, stream: int) -> TimedPlan:
    """The plan that the bundle would have for an Orin, assembled for this GPU."""
    compiled, plans = plan_graph(onnx.load_from_string(bundle.read(GRAPH)), len(images), [ORIN])
    assert compiled.whole
    constants = bytes(plans.pool.content[slice(*compiled.whole.constants)])
    launcher = Launcher(compile_kernels(plans.jobs, assembled_for=sm))
    return TimedPlan(compiled.plan(compiled.whole), launcher, constants, [images], stream)
