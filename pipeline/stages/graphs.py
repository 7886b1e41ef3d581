"""The two stages that all precisions share, with their cache."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec
from filelock import FileLock

from tokenrt.errors import TokenrtError
from tokenrt.files import digest
from tokenrt.pipeline.imagenet import imagenet_labels
from tokenrt.pipeline.request import ModelSource, Request
from tokenrt.pipeline.stages.cache import cached, code_digest
from tokenrt.preprocess import Size, Task

EXPORTED, REWRITTEN = "exported.onnx", "rewritten.onnx"


@dataclass(frozen=True)
class Graph:
    content: bytes
    task: Task
    size: Size
    labels: list[str]
    fixed_batch: bool
    multi_label: bool
    notes: list[str]


def export_key(source: ModelSource) -> str:
    described = (source.size, source.labels, source.mean, source.std, source.task)
    return digest(source.model, source.weights.digest, described, code_digest("export"))


def rewrite_key(source: ModelSource) -> str:
    return digest(export_key(source), code_digest("rewrite"))


def exported_graph(request: Request) -> Graph:
    source = request.source
    with FileLock(request.work / "stage.lock"):
        content, facts = cached(
            request.work / EXPORTED,
            export_key(source),
            "Exporting to ONNX",
            lambda: _export(source),
        )
    return msgspec.convert(facts | {"content": content}, Graph, builtin_types=(bytes,))


def rewritten_graph(request: Request) -> Graph:
    exported = exported_graph(request)

    def make() -> tuple[bytes, dict[str, Any]]:
        from tokenrt.pipeline.stages.rewrite import rewrite

        content, findings = rewrite(exported.content)
        counts = ", ".join(f"{count} {kind}" for kind, count in findings.matched.items())
        return content, {"notes": [f"Matched: {counts or 'no fused op'}.", *findings.near_misses]}

    with FileLock(request.work / "stage.lock"):
        key = rewrite_key(request.source)
        content, facts = cached(request.work / REWRITTEN, key, "Rewriting into fused ops", make)
    return replace(exported, content=content, notes=[*facts["notes"], *exported.notes])


def _export(source: ModelSource) -> tuple[bytes, dict[str, Any]]:
    from tokenrt.pipeline.stages.check import has_fixed_batch, input_size

    notes, multi_label, added = [], False, []
    if source.spec:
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
        from tokenrt.pipeline.stages.import_onnx import import_onnx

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
    facts = {
        "task": "segmentation" if len(model.graph.output) == 2 else "classification",
        "size": input_size(model),
        "labels": [*(source.labels or labels), *added],
        "multi_label": multi_label,
        "fixed_batch": has_fixed_batch(model),
        "notes": notes,
    }
    return model.SerializeToString(), facts
