"""The stages that make a bundle, each with all that it reads."""

from tokenrt.bundle.manifest import Manifest
from tokenrt.calib.images import folder_key, sample_key
from tokenrt.calib.record import Calibration, read_calibration
from tokenrt.pipeline.request import Request
from tokenrt.pipeline.runner import HashedPath, Stage
from tokenrt.pipeline.stages.assemble import assemble
from tokenrt.pipeline.stages.calibrate import Budget, calibrate, confirm
from tokenrt.pipeline.stages.convert import convert
from tokenrt.pipeline.stages.graphs import ModelGraph, export_graph, rewrite_graph
from tokenrt.pipeline.stages.kernels import compile_graph
from tokenrt.pipeline.stages.reference import run_reference


def exported(request: Request) -> Stage[ModelGraph]:
    return Stage("Exporting to ONNX", export_graph, request.source, keep_in=request.work)


def rewritten(request: Request) -> Stage[ModelGraph]:
    return Stage("Rewriting into fused ops", rewrite_graph, exported(request), keep_in=request.work)


def calibrated(request: Request, graph: Stage[ModelGraph]) -> Stage[Calibration]:
    options = request.options
    return Stage(
        "Calibrating",
        calibrate,
        graph,
        request.precision,
        request.framing,
        options.calib and HashedPath(options.calib, sample_key),
        options.policy and read_calibration(options.policy).without_measurements(),
        _budget(request),
        keep_in=request.work,
    )


def confirmed(
    request: Request, graph: Stage[ModelGraph], calibration: Calibration
) -> Stage[Calibration]:
    inputs = (graph, request.framing, calibration, _budget(request))
    return Stage("Checking the choices against MAX_DROP", confirm, *inputs, keep_in=request.work)


def _budget(request: Request) -> Budget | None:
    if not request.data or request.max_drop is None:
        return None
    data = HashedPath(request.data, folder_key)
    return Budget(data, request.max_drop, request.source.stored_ranges())


def assembled(
    request: Request, graph: Stage[ModelGraph], calibration: Calibration, sms: list[int]
) -> Stage[tuple[Manifest, dict[str, bytes]]]:
    """The bundle itself is this result's cache, so the stages after the reference store none."""
    options, precision, batch = request.options, request.precision, request.batch
    reference = Stage("Making the probe", run_reference, graph, keep_in=request.work)
    is_random = request.source.weights.origin == "random"
    inputs = (graph, reference, precision, calibration, is_random)
    converted = Stage(f"Converting to {precision}", convert, *inputs)
    plugins, kernels = options.plugins or "auto", None
    if plugins != "off" and precision != "fp32":
        title = f"Compiling kernels for SM {', '.join(map(str, sms))}"
        kernels = Stage(title, compile_graph, converted, batch, sms, bool(options.target))
    settings = (request.source, batch, plugins, request.framing)
    return Stage(None, assemble, graph, converted, kernels, *settings)
