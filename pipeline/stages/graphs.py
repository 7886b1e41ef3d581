"""The FP32 graph: exported or imported, and then rewritten into fused ops."""

from dataclasses import dataclass, replace

from tokenrt.errors import TokenrtError
from tokenrt.pipeline.imagenet import imagenet_labels
from tokenrt.pipeline.request import ModelSource
from tokenrt.pipeline.stages.check import has_fixed_batch, input_size
from tokenrt.pipeline.stages.import_onnx import import_onnx
from tokenrt.pipeline.stages.rewrite import rewrite
from tokenrt.preprocess import Size, Task


@dataclass(frozen=True)
class Graph:
    content: bytes
    task: Task
    size: Size
    labels: list[str]
    fixed_batch: bool
    multi_label: bool
    notes: list[str]


def rewrite_graph(exported: Graph) -> Graph:
    content, findings = rewrite(exported.content)
    return replace(exported, content=content, notes=[*findings.notes, *exported.notes])


def export_graph(source: ModelSource) -> Graph:
    notes, multi_label, added = [], False, []
    if source.spec:  # only these need torch
        from tokenrt.pipeline.models.weights import load_network
        from tokenrt.pipeline.stages.export import export_network, random_network

        if source.path:
            network = load_network(source.spec, source.path, source.size)
        else:
            network = random_network(
                source.spec, source.size or source.spec.default_size, source.labels
            )
        model, labels = export_network(network), network.labels
    else:
        assert source.path
        imported = import_onnx(source.path, source.size, source.mean, source.std, source.task)
        model, multi_label, added = (
            imported.model,
            imported.multi_label or imported.adds_none,
            ["none"] * imported.adds_none,
        )
        labels = [f"class {index}" for index in range(imported.classes - len(added))]
        notes.append(f"The file ends in {imported.ends_in}, and the bundle gives its answers.")
        mean, std = (",".join(f"{v:g}" for v in each) for each in (source.mean, source.std))
        notes.append(f"It is fed RGB in 0 to 1, less MEAN={mean}, over STD={std}.")
        if added:
            notes.append(
                "A pixel gets its likeliest class, or `none` if no class is above one half."
            )
    if source.labels and len(source.labels) != len(labels):
        raise TokenrtError(
            f"LABELS names {len(source.labels)} classes, and the network has {len(labels)}."
        )
    if not source.labels and labels[0] == "class 0" and len(labels) == 1000:
        labels = imagenet_labels() or labels
        if labels[0] != "class 0" and source.weights.origin == "user":
            notes.append("Its 1,000 classes are taken to be ImageNet's; LABELS=file names others.")
    return Graph(
        model.SerializeToString(),
        "segmentation" if len(model.graph.output) == 2 else "classification",
        input_size(model),
        [*(source.labels or labels), *added],
        has_fixed_batch(model),
        multi_label,
        notes,
    )
