"""Measures ranges and chooses each layer's precision. ModelOpt is imported only if it is used."""

from dataclasses import dataclass, replace
from pathlib import Path

from tokenrt.bundle import Precision
from tokenrt.calib.images import MOST, Sample, sample_images
from tokenrt.calib.overflow import overflowing_nodes
from tokenrt.calib.record import Calibration, Choices
from tokenrt.console import say
from tokenrt.data.datasets import Dataset
from tokenrt.data.folders import open_folder
from tokenrt.errors import TokenrtError
from tokenrt.graphs.groups import open_graph
from tokenrt.pipeline.request import resize_for
from tokenrt.pipeline.stages.graphs import Graph
from tokenrt.pipeline.stages.runner import HashedPath
from tokenrt.preprocess import Resize
from tokenrt.probe import probe_images


@dataclass(frozen=True)
class Budget:
    data: HashedPath
    max_drop: float
    stored_ranges: Calibration | None  # the weights' own, for a search that has no CALIB


def calibrate(
    graph: Graph,
    precision: Precision,
    resize: Resize | None,
    calib: HashedPath | None,
    choices: Choices | None,
    budget: Budget | None,
) -> Calibration:
    resize = resize_for(graph.task, resize)
    sample = sample_images(calib.path, resize, graph.size) if calib else None
    if precision == "fp16":
        images = list(sample.images) if sample else []
        return Calibration(keep_fp32=overflowing_nodes(open_graph(graph.content), images))
    if budget:
        return _search(graph, resize, sample, budget)

    from tokenrt.calib import policy

    if sample is None:
        return policy.rough_calibration(graph.content, probe_images(graph.size)[:4])
    if choices is None:
        measured = policy.calibrate(graph.content, sample.images)
    else:
        say("  Keeping the choices in POLICY.")
        ranges = policy.rough_calibration(graph.content, sample.images)
        measured = replace(ranges, choices=choices, custom=True)
    return replace(measured, images=sample.fingerprints)


def _search(graph: Graph, resize: Resize, sample: Sample | None, budget: Budget) -> Calibration:
    data = _labelled(budget.data.path, graph)

    from tokenrt.calib.budget import search
    from tokenrt.calib.policy import rank_layers

    if (ranked := None if sample else budget.stored_ranges) is None:
        sample = sample or sample_images(_spare_images(budget.data.path, data), resize, graph.size)
        ranked = replace(rank_layers(graph.content, sample.images), images=sample.fingerprints)
    return search(graph.content, ranked, data, graph.task, resize, graph.size, budget.max_drop)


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


def _spare_images(folder: Path, data: Dataset) -> list[Path]:
    """DATA's training split, or else at most a quarter of it."""
    training = open_folder(folder).photos("train")
    return training or [each.path for each in data.examples[:: max(4, len(data) // MOST)]]
