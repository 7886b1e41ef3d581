"""`make engine`: runs the stages that are stale, publishes the bundle, and builds its engine."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import msgspec

from tokenrt.bundle import GRAPH, MANIFEST, PRECISION, Bundle, open_bundle
from tokenrt.bundle.manifest import encode_manifest
from tokenrt.bundle.targets import ARCHITECTURES, names_rtx, parse_targets
from tokenrt.cuda.gpu import find_gpu, gpu_present
from tokenrt.data.classes import without_void
from tokenrt.engine.building import build_here
from tokenrt.engine.opening import uses_cpu
from tokenrt.errors import TokenrtError, check_input_limits
from tokenrt.options import BuildOptions
from tokenrt.pipeline.calibrations import (
    has_other_calibration,
    new_calibration,
    previous_calibration,
    ready_calibration,
    within_budget,
)
from tokenrt.pipeline.request import Request, resolve
from tokenrt.pipeline.stages import flow
from tokenrt.pipeline.stages.graphs import ModelGraph
from tokenrt.pipeline.stages.publish import check_destination, publish
from tokenrt.utils.console import say
from tokenrt.utils.files import digest, locked


def make_engine(
    options: BuildOptions, out: Path | None, data: Path | None, max_drop: float | None, backend: str
) -> tuple[Bundle, str]:
    """The bundle, and what this machine could build of it."""
    request = resolve(options, out, data, max_drop)
    if uses_cpu(backend) and backend == "auto" and names_rtx(options.target):
        backend = "rtx" if find_spec("tensorrt_rtx") else backend
    with _build_lock(request.folder):
        bundle = _make_bundle(request)
        try:
            return bundle, build_here(bundle, backend)
        except TokenrtError as error:
            raise TokenrtError(
                f"The bundle {bundle.folder} is whole, but has no engine. {error}"
            ) from error


def make_bundle(request: Request) -> Bundle:
    with _build_lock(request.folder):
        return _make_bundle(request)


def _build_lock(folder: Path) -> AbstractContextManager[None]:
    return locked(folder.with_name(f".{folder.name}.lock"))


def _make_bundle(request: Request) -> Bundle:
    folder, sms = request.folder, _target_sms(request.options.target)
    check_destination(folder, _inputs_of(request))
    old, previous = _intact_bundle(folder), previous_calibration(folder)
    if old:
        _check_same_origin(request, old)
    graph = flow.rewritten(request)
    measuring = flow.calibrated(request, graph)
    calibration = ready_calibration(request, measuring, previous)
    if calibration is None:
        _check_fits(request, graph.result)  # before the long part
        calibration = new_calibration(request, measuring, previous)
    calibration = within_budget(request, graph, calibration)
    assembled = flow.assembled(request, graph, calibration, sms)
    inputs = {"stages": assembled.key, "origin": request.origin}
    if old and old.manifest.inputs.get("stages") == assembled.key:
        return old
    _check_fits(request, graph.result)
    manifest, files = assembled.result
    files[MANIFEST] = encode_manifest(replace(manifest, inputs=inputs))
    rejudged = previous and msgspec.structs.replace(previous, verdict=calibration.verdict)
    is_kept = rejudged == calibration
    if previous and previous.custom and not (is_kept and PRECISION in files):
        content = (folder / PRECISION).read_bytes()
        copy = f"precision.{digest(content)[:8]}.json"
        files[copy] = content
        say(f"The earlier precision file is replaced, and kept as {folder / copy}.")
    same_graph = old and old.manifest.files[GRAPH] == manifest.files[GRAPH]
    same_batch = old and old.manifest.batch == manifest.batch
    publish(folder, files, keep_engines=bool(same_graph and same_batch))
    return open_bundle(folder)


def existing_or_new(request: Request) -> Bundle:
    """For commands that only use a bundle: they build a missing one, and change none."""
    if not (request.folder / MANIFEST).exists():
        return make_bundle(request)
    bundle, options, source = open_bundle(request.folder), request.options, request.source
    manifest, scaling = bundle.manifest, source.normalisation
    names = without_void(source.labels or ())
    differences = {
        "weights": manifest.weights.digest != source.weights.digest,
        "SIZE": options.size and manifest.size != source.size,
        "BATCH": options.batch and manifest.batch != options.batch,
        "PLUGINS": options.plugins and manifest.plugins != options.plugins,
        "RESIZE or CROP": (options.resize or options.crop or source.stated.resizing)
        and manifest.fit != request.framing.fit(manifest.task),
        "LABELS": source.labels and without_void(manifest.labels) not in (names, [*names, "none"]),
        "MEAN or STD": (manifest.mean, manifest.std) != (scaling.mean, scaling.std),
        "CALIB or POLICY": request.precision == "int8"
        and has_other_calibration(bundle, options.calib, options.policy),
    }
    if changed := [name for name, differs in differences.items() if differs]:
        raise TokenrtError(
            f"{bundle.folder} was made with other {changed[0]}. First run `make engine` "
            f"with these options and PRECISION={request.precision}."
        )
    return bundle


def cpu_only_bundle(request: Request) -> Bundle:
    """Make a bundle with no kernels. It goes in the work folder, so that nobody ships it."""
    options = replace(request.options, plugins="off")
    folder = request.work / request.folder.name
    return make_bundle(replace(request, options=options, folder=folder, is_folder_chosen=True))


def _check_same_origin(request: Request, old: Bundle) -> None:
    """Many exports are named model.onnx, so refuse to replace a bundle made from another path."""
    manifest, weights = old.manifest, request.source.weights
    if request.is_folder_chosen or manifest.weights.digest == weights.digest:
        return
    if manifest.inputs.get("origin", request.origin) != request.origin:
        raise TokenrtError(
            f"{old.folder} was made from another {manifest.weights.name}, and would be replaced. "
            "Give OUT: a new folder to keep both, or that one to replace it."
        )


def _inputs_of(request: Request) -> list[Path]:
    """The input files, except the bundle's own precision file: as POLICY, its choices survive."""
    own = request.folder / PRECISION
    return [each for each in request.options.files if each.resolve() != own]


def _check_fits(request: Request, graph: ModelGraph) -> None:
    """An ONNX file's task and size are known only once it has been read."""
    check_input_limits(graph.size, request.batch)
    request.framing.fit(graph.task)
    if graph.fixed_batch and request.batch > 1:
        raise TokenrtError(
            f"{request.source.path} takes one image. For BATCH, export a dynamic axis."
        )


def _intact_bundle(folder: Path) -> Bundle | None:
    try:
        bundle = open_bundle(folder)
        for name in bundle.manifest.files:
            bundle.read(name)
    except TokenrtError:
        return None
    return bundle


def _target_sms(target: Sequence[str] | None) -> list[int]:
    sms = set(parse_targets(target))
    if not target and gpu_present():
        with suppress(TokenrtError):  # building the engine reports it
            sms |= {find_gpu().sm} & set(ARCHITECTURES)
    return sorted(sms)
