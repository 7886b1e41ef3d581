"""Measures ranges and chooses each layer's precision. ModelOpt is imported only if it is used."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from tokenrt.bundle.probe import probe_images
from tokenrt.calib.images import MOST, Sample, sample_images
from tokenrt.calib.overflow import overflowing_nodes
from tokenrt.calib.record import Calibration
from tokenrt.calib.tolerance import Tolerances
from tokenrt.data.datasets import Dataset
from tokenrt.data.folders import open_folder
from tokenrt.errors import TokenrtError
from tokenrt.graphs.groups import open_graph
from tokenrt.pipeline.framing import Framing
from tokenrt.pipeline.runner import HashedPath
from tokenrt.pipeline.stages.graphs import ModelGraph
from tokenrt.preprocess import Fit
from tokenrt.types import Precision
from tokenrt.utils.console import say


@dataclass(frozen=True)
class Budget:
    data: HashedPath
    max_drop: float
    stored_ranges: Calibration | None  # the weights' own, for a search that has no CALIB


def calibrate(
    graph: ModelGraph,
    precision: Precision,
    framing: Framing,
    calib: HashedPath | None,
    given: Calibration | None,  # what POLICY chose
    budget: Budget | None,
) -> Calibration:
    fit = framing.fit(graph.task)
    sample = sample_images(calib.path, fit, graph.size) if calib else None
    if precision == "fp16":
        images = list(sample.images) if sample else []
        return Calibration(keep_fp32=overflowing_nodes(open_graph(graph.content), images))

    from tokenrt.calib import policy

    if not (sample or budget):  # random weights
        return policy.rough_calibration(graph.content, probe_images(graph.size)[:4])
    probe = Tolerances.measured(graph.content, graph.size)
    if sample and given:
        say("  Keeping the choices in POLICY.")
        measured = policy.probe_safe_calibration(graph.content, sample.images, probe)
        measured = replace(
            given,
            ranges=measured.ranges,
            keep_fp32=sorted({*given.keep_fp32, *measured.keep_fp32}),
            custom=True,
            policy=given.choices_digest,
        )
    elif budget:
        return _search(graph, fit, sample, budget, probe)
    else:
        assert sample
        measured = policy.calibrate(graph.content, sample.images, graph.results, probe)
    return replace(measured, images=sample.fingerprints)


def confirm(
    graph: ModelGraph, framing: Framing, calibration: Calibration, budget: Budget
) -> Calibration:
    """Checks choices that were given, by POLICY or by an edit, against the budget."""
    from tokenrt.calib.budget import Scorer, confirm

    data, used = _labelled(budget.data.path, graph), [*calibration.images, *calibration.searched]
    scorer = Scorer(graph.content, graph.results, data, framing.fit(graph.task), graph.size, used)
    return confirm(scorer, calibration, budget.max_drop)


def _search(
    graph: ModelGraph, fit: Fit, sample: Sample | None, budget: Budget, probe: Tolerances
) -> Calibration:
    from tokenrt.calib.budget import Scorer, search
    from tokenrt.calib.policy import rank_layers

    data = _labelled(budget.data.path, graph)
    if (ranked := None if sample else budget.stored_ranges) is None:
        sample = sample or sample_images(_spare_images(budget.data.path, data), fit, graph.size)
        ranked = rank_layers(graph.content, sample.images, probe)
        ranked = replace(ranked, images=sample.fingerprints)
    scorer = Scorer(graph.content, graph.results, data, fit, graph.size, ranked.images)
    return search(scorer, ranked, probe, budget.max_drop)


def _labelled(folder: Path, graph: ModelGraph) -> Dataset:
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
