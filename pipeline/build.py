"""`make engine`: runs the stages that are stale, and publishes the bundle."""

from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

from tokenrt.bundle import GRAPH, MANIFEST, PRECISION, Bundle, open_bundle
from tokenrt.calib.record import Calibration
from tokenrt.console import say
from tokenrt.errors import TokenrtError, check_input_limits
from tokenrt.files import digest
from tokenrt.gpu import find_gpu, gpu_present
from tokenrt.kernels.targets import ARCHITECTURES, parse_targets
from tokenrt.pipeline.request import Request
from tokenrt.pipeline.stages.cache import code_digest
from tokenrt.pipeline.stages.calibrate import (
    new_calibration,
    previous_calibration,
    ready_calibration,
)
from tokenrt.pipeline.stages.graphs import rewrite_key, rewritten_graph
from tokenrt.pipeline.stages.publish import check_destination, publish


def holding(folder: Path) -> BaseFileLock:
    """One build at a time for each bundle. A process may take it again."""
    return FileLock(folder.with_name(f".{folder.name}.lock"), is_singleton=True)


def make_bundle(request: Request) -> Bundle:
    folder, sms = request.folder, _target_sms(request.options.target)
    with holding(folder):
        check_destination(folder, _inputs_of(request))
        old, previous = _whole_bundle(folder), previous_calibration(folder)
        calibration = ready_calibration(request, previous)
        if old and calibration and old.manifest.inputs == _inputs(request, calibration, sms):
            return old
        graph = rewritten_graph(request)
        check_input_limits(graph.size, request.batch)
        request.resize_for(graph.task)
        if graph.fixed_batch and request.batch > 1:
            raise TokenrtError(
                f"{request.source.path} takes one image. For BATCH, export a dynamic axis."
            )
        calibration = calibration or new_calibration(request, graph)

        from tokenrt.pipeline.stages.assemble import assemble

        files = assemble(request, graph, calibration, sms, _inputs(request, calibration, sms))
        if previous and previous.custom and (previous != calibration or PRECISION not in files):
            content = (folder / PRECISION).read_bytes()
            copy = f"precision.{digest(content)[:8]}.json"
            files[copy] = content
            say(f"The earlier precision choice is replaced, and kept as {folder / copy}.")
        same_graph = old is not None and old.manifest.files[GRAPH] == digest(files[GRAPH])
        publish(folder, files, keep_engines=same_graph and old.manifest.batch == request.batch)  # type: ignore[union-attr]
        return open_bundle(folder)


def existing_or_new(request: Request) -> Bundle:
    """For commands that only use a bundle: they build a missing one, and change none."""
    if not (request.folder / MANIFEST).exists():
        return make_bundle(request)
    bundle, options, source = open_bundle(request.folder), request.options, request.source
    manifest = bundle.manifest
    differences = {
        "weights": manifest.weights.digest != source.weights.digest,
        "SIZE": options.size and manifest.size != source.size,
        "BATCH": options.batch and manifest.batch != options.batch,
        "PLUGINS": options.plugins and manifest.plugins != options.plugins,
        "RESIZE": options.resize and manifest.fit != options.resize,
        "LABELS": source.labels
        and manifest.labels not in (source.labels, [*source.labels, "none"]),
        "MEAN or STD": (options.mean or options.std)
        and (manifest.mean, manifest.std) != (source.mean, source.std),
        "CALIB or POLICY": (options.calib or options.policy)
        and request.precision == "int8"
        and manifest.inputs["calibration"]
        != _digest_of(ready_calibration(request, previous_calibration(bundle.folder))),
    }
    if changed := [name for name, differs in differences.items() if differs]:
        raise TokenrtError(
            f"{bundle.folder} was made with other {changed[0]}. First run `make engine` "
            f"with these options and PRECISION={request.precision}."
        )
    return bundle


def _inputs_of(request: Request) -> list[Path]:
    """A bundle's own precision file may be its POLICY: what it chose is kept."""
    own = request.folder / PRECISION
    return [each for each in request.options.files if each.resolve() != own]


def _inputs(request: Request, calibration: Calibration, sms: list[int]) -> dict[str, str]:
    return {
        "graph": rewrite_key(request.source),
        "calibration": _digest_of(calibration),
        "options": digest(
            request.precision,
            request.batch,
            request.options.resize,
            request.options.plugins or "auto",
            sms,
            request.source.weights,
        ),
        "code": code_digest("bundle"),
    }


def _digest_of(calibration: Calibration | None) -> str:
    return digest(calibration.encode()) if calibration else ""


def _whole_bundle(folder: Path) -> Bundle | None:
    try:
        bundle = open_bundle(folder)
        for name in bundle.manifest.files:
            bundle.read(name)
    except TokenrtError:
        return None
    return bundle


def _target_sms(target: str | None) -> list[int]:
    sms = set(parse_targets(target))
    if not target and gpu_present():
        with suppress(TokenrtError):  # building the plan reports it
            sms |= {find_gpu().sm} & set(ARCHITECTURES)
    return sorted(sms)
