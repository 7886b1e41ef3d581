"""Where a bundle's calibration comes from: the last build, a file, the weights, or images."""

from dataclasses import replace
from pathlib import Path

from tokenrt.bundle import PRECISION, open_bundle
from tokenrt.calib.images import MOST, content_key, sample_images, sample_key
from tokenrt.calib.record import Calibration, read_calibration
from tokenrt.console import say, stage
from tokenrt.data.datasets import Dataset
from tokenrt.data.folders import open_folder
from tokenrt.data.images import list_files
from tokenrt.errors import TokenrtError
from tokenrt.files import digest, file_digest
from tokenrt.pipeline.request import Request
from tokenrt.pipeline.stages.cache import code_digest
from tokenrt.pipeline.stages.graphs import Graph, export_key
from tokenrt.probe import probe_images


def previous_calibration(folder: Path) -> Calibration | None:
    """That of the bundle about to be replaced, marked as custom if the user has edited it."""
    if not (folder / PRECISION).is_file():
        return None
    previous = read_calibration(folder / PRECISION)
    try:
        written = open_bundle(folder).manifest.files.get(PRECISION)
    except TokenrtError:
        return replace(previous, custom=True)
    if written == file_digest(folder / PRECISION):
        return previous
    return replace(
        previous, custom=True, verdict="The choices were edited; `make report` measures them."
    )


def ready_calibration(request: Request, previous: Calibration | None) -> Calibration | None:
    """The calibration to use, if it takes no measuring."""
    source, options = request.source, request.options
    if request.precision == "fp32":
        return Calibration()
    if options.calib or request.data or (source.weights.origin == "random" and not options.policy):
        return previous if previous and previous.inputs == _inputs_key(request) else None
    if options.policy and request.precision == "int8":
        policy = read_calibration(options.policy)
        if policy.weights != source.weights.digest:
            raise TokenrtError(
                f"The ranges in {options.policy} are of other weights. Add CALIB to measure new "
                "ones and keep its choices."
            )
        return replace(policy, custom=True)
    if previous and previous.custom and previous.weights == source.weights.digest:
        return previous
    if stored := source.stored_ranges():
        stored = replace(stored, weights=source.weights.digest)
        return stored if request.precision == "int8" else Calibration(keep_fp32=stored.keep_fp32)
    if request.precision == "int8":
        raise TokenrtError(
            f"{source.weights.name} carries no activation ranges, and INT8 needs them. "
            "Add CALIB=<a folder of images, or a video>, or use PRECISION=fp16."
        )
    return Calibration()


def new_calibration(request: Request, graph: Graph) -> Calibration:
    key = _inputs_key(request)
    with stage("Calibrating"):
        calibration = _measure(request, graph)
    return replace(calibration, weights=request.source.weights.digest, inputs=key)


def _measure(request: Request, graph: Graph) -> Calibration:
    from tokenrt.calib.overflow import overflowing_nodes
    from tokenrt.graphs.groups import open_graph

    options, resize = request.options, request.resize_for(graph.task)
    sample = sample_images(options.calib, resize, graph.size) if options.calib else None
    if request.precision == "fp16":
        images = list(sample.images) if sample else []
        return Calibration(keep_fp32=overflowing_nodes(open_graph(graph.content), images))
    data = _labelled(request.data, graph) if request.data else None

    from tokenrt.calib import budget, policy

    if data and request.max_drop is not None:
        ranked = None if sample else request.source.stored_ranges()
        if ranked is None:
            sample = sample or sample_images(_spare_images(request, data), resize, graph.size)
            ranked = replace(
                policy.rank_layers(graph.content, sample.images), images=sample.fingerprints
            )
        return budget.search(
            graph.content, ranked, data, graph.task, resize, graph.size, request.max_drop
        )
    if sample is None:
        return policy.rough_calibration(graph.content, probe_images(graph.size)[:4])
    if options.policy:
        say(f"  Keeping the choices in {options.policy}.")
        choices = read_calibration(options.policy).choices
        measured = replace(
            policy.rough_calibration(graph.content, sample.images), choices=choices, custom=True
        )
    else:
        measured = policy.calibrate(graph.content, sample.images)
    return replace(measured, images=sample.fingerprints)


def _labelled(folder: Path, graph: Graph) -> Dataset:
    data = open_folder(folder)
    if data.splits and data.first("val") is None:
        raise TokenrtError(
            f"{folder} has no val split, and a search must use neither test nor train."
        )
    dataset = data.dataset(graph.task, data.first("val"))
    if dataset is None:
        raise TokenrtError(
            f"MAX_DROP needs labels, and {folder} has none. Give it as CALIB instead."
        )
    return dataset.relabelled(graph.labels)


def _spare_images(request: Request, data: Dataset) -> list[Path]:
    """DATA's training split, or else at most a quarter of it."""
    training = open_folder(request.data).photos("train") if request.data else None
    return training or [each.path for each in data.examples[:: max(4, len(data) // MOST)]]


def _inputs_key(request: Request) -> str:
    calib, policy, data = request.options.calib, request.options.policy, request.data
    return digest(
        export_key(request.source),
        code_digest("calibrate"),
        request.precision,
        request.options.resize,
        calib and sample_key(calib),
        policy and file_digest(policy),
        data and [(path.relative_to(data), content_key(path)) for path in list_files(data)],
        request.max_drop,
    )
