"""The FP32 graph: exported or imported, and then rewritten into fused ops."""

from dataclasses import dataclass, replace

import onnx

from tokenrt.data.classes import without_void
from tokenrt.errors import TokenrtError
from tokenrt.pipeline.catalogue import ModelSpec
from tokenrt.pipeline.imagenet import imagenet_labels, with_names
from tokenrt.pipeline.request import ModelSource
from tokenrt.pipeline.stages.check import has_fixed_batch, input_size
from tokenrt.pipeline.stages.import_onnx import import_onnx
from tokenrt.pipeline.stages.rewrite import rewrite
from tokenrt.result import ResultMaker
from tokenrt.types import Size, Task


@dataclass(frozen=True)
class ModelGraph:
    content: bytes
    task: Task
    size: Size
    labels: list[str]
    fixed_batch: bool
    multi_label: bool
    notes: list[str]

    @property
    def results(self) -> ResultMaker:
        return ResultMaker(self.labels, self.multi_label)


def rewrite_graph(exported: ModelGraph) -> ModelGraph:
    content, findings = rewrite(exported.content)
    return replace(exported, content=content, notes=[*findings.notes, *exported.notes])


def export_graph(source: ModelSource) -> ModelGraph:
    return _exported(source, source.spec) if source.spec else _imported(source)


def _exported(source: ModelSource, spec: ModelSpec) -> ModelGraph:
    # Only these need torch.
    from tokenrt.pipeline.models.weights import load_network
    from tokenrt.pipeline.stages.export import export_network, random_network

    if source.path:
        network = load_network(spec, source.path, source.size)
    else:
        network = random_network(spec, source.size or spec.default_size, source.labels)
    labels = network.labels
    if source.labels:
        labels = fitted_labels(source.labels, len(labels), "LABELS")
    elif source.weights.origin == "pretrained":
        labels = imagenet_labels() or labels
    return _graph(export_network(network), labels, False, [])


def _imported(source: ModelSource) -> ModelGraph:
    assert source.path
    stated, scaling = source.stated, source.normalisation
    imported = import_onnx(
        source.path, scaling, source.size, source.task, source.output, stated.size
    )
    mean, std = (",".join(f"{v:g}" for v in each) for each in (scaling.mean, scaling.std))
    notes = [
        f"The file ends in {imported.ends_in}, and the bundle gives its answers.",
        f"It is fed {'BGR' if scaling.is_bgr else 'RGB'} in 0 to 1, less MEAN={mean}, "
        f"over STD={std}, by {scaling.origin}.",
    ]
    count = imported.classes - imported.adds_none
    if source.labels:
        labels = fitted_labels(source.labels, count, "LABELS")
    elif stated.names:
        names = with_names(stated.names.labels)
        if (len(names), count) == (1, 2):  # one logit, for whether it is that class
            names = ["background" if len(imported.model.graph.output) == 2 else "other", *names]
        labels = fitted_labels(names, count, stated.names.origin)
    else:
        labels = [f"class {index}" for index in range(count)]
    if imported.adds_none:
        labels = [*labels, "none"]
        notes.append("A pixel gets its likeliest class, or `none` if no class is above one half.")
    graph = _graph(imported.model, labels, imported.multi_label or imported.adds_none, notes)
    if stated.is_multi_label and graph.task == "classification" and imported.ends_in == "logits":
        return replace(graph, multi_label=not (stated.names and len(stated.names.labels) == 1))
    return graph


def fitted_labels(labels: list[str], classes: int, origin: str) -> list[str]:
    """A data set's file of classes may also name void, which a network has no output for."""
    if len(labels) == classes:
        return labels
    if len(kept := without_void(labels)) != classes:
        raise TokenrtError(
            f"{origin} names {len(labels)} classes, and the network has {classes}. "
            "Give LABELS=file with the network's own."
        )
    return kept


def _graph(
    model: onnx.ModelProto, labels: list[str], multi_label: bool, notes: list[str]
) -> ModelGraph:
    task: Task = "segmentation" if len(model.graph.output) == 2 else "classification"
    content = model.SerializeToString()
    return ModelGraph(
        content, task, input_size(model), labels, has_fixed_batch(model), multi_label, notes
    )
