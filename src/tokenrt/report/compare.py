"""Runs bundles side by side, and sums up what each loses against the first."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tokenrt.bundle import GRAPH, Bundle
from tokenrt.data import metrics
from tokenrt.data.confusion import why_wrong
from tokenrt.engine.opening import uses_cpu
from tokenrt.errors import TokenrtError
from tokenrt.report.examples import Examples, open_examples
from tokenrt.report.findings import ClassRow, Report, Row
from tokenrt.report.pictures import Gallery
from tokenrt.report.running import Runner
from tokenrt.report.scoring import Tally, fresh_runs, score_images
from tokenrt.report.verdict import DEFAULT_MAX_DROP, Judgement, headline
from tokenrt.utils.console import progress
from tokenrt.utils.timing import measure


@dataclass(frozen=True)
class Comparison:
    report: Report
    judgements: list[Judgement]  # of each row after the first
    gallery: Gallery


def compare(
    bundles: Sequence[Bundle], data: Path, backend: str, max_drop: float | None
) -> Comparison:
    manifest, names = bundles[0].manifest, _names(bundles)
    examples, runners = open_examples(data, manifest), [Runner(each, backend) for each in bundles]
    tally, gallery, left_out = _measure(bundles, names, examples, runners)
    images, labels = len(tally.agreement), runners[0].model.labels
    is_classifier = manifest.task == "classification"
    metric, second = ("top-1", "top-5") if is_classifier else ("mIoU", "pixel accuracy")
    measured = metric if tally.is_labelled else "agreement"
    fault = _fault(tally, labels, is_classifier)
    unit = "image" if examples.run_length == 1 else "second"
    has_wrong_reference, samples = bool(fault), len(tally.runs)
    judgements = []
    for at, name in enumerate(names[1:], 1):
        drop = _drop(tally, at, is_classifier)  # with its interval
        judgements.append(
            Judgement(name, measured, samples, *drop, max_drop, unit, has_wrong_reference)
        )
    verdict, judged, summary = headline(judgements, names[0], fault)
    rows = zip(bundles, names, runners, _latencies(runners), [None, *judgements], strict=True)
    report = Report(
        summary,
        verdict,
        DEFAULT_MAX_DROP if max_drop is None else max_drop,
        judged,
        manifest.model,
        manifest.weights.describe(len(labels)),
        "/".join(examples.place.resolve().parts[-2:]),
        images,
        metric,
        second,
        labels,
        [_row(tally, at, *each) for at, each in enumerate(rows)],
        _classes(tally, labels, names.index(judged)),
        bundles[-1].manifest.layers,
        _notes(bundles, backend, left_out, tally.is_labelled),
    )
    return Comparison(report, judgements, gallery)


def _measure(
    bundles: Sequence[Bundle], names: list[str], examples: Examples, runners: Sequence[Runner]
) -> tuple[Tally, Gallery, int]:
    """Also returns how many images were left out because INT8 was calibrated on them."""
    calibrated = {name for each in bundles for name in each.manifest.calibration_images}
    tally, gallery = Tally(len(bundles), len(bundles[0].manifest.labels)), Gallery(names)
    seen = iter(progress(score_images(examples.items, runners), "measuring", examples.count))
    left_out: list[str] = []
    for run in fresh_runs(seen, examples.run_length, calibrated, left_out):
        tally.add(run)
        for each in run:
            gallery.add(each)
    if left_out and not tally.runs:
        raise TokenrtError(
            f"INT8 was calibrated on the images of {examples.place}, so they cannot show what it "
            "loses on others. Give DATA that CALIB did not hold."
        )
    if not tally.runs:
        raise TokenrtError(f"{examples.place} gave no frames.")
    if tally.is_labelled and not tally.class_images.any():
        raise TokenrtError(f"Every pixel of the masks in {examples.place} is void.")
    return tally, gallery, len(left_out)


def _fault(tally: Tally, labels: Sequence[str], is_classifier: bool) -> str | None:
    """Why the reference's own answers cannot be right, or None if they are plausible."""
    if tally.is_labelled:
        return why_wrong(tally.confusion, labels)
    found = np.flatnonzero(tally.class_images)
    if is_classifier or len(found) > 1 or len(set(labels)) == 1:
        return None
    return (
        f"it answers {labels[found[0]]!r} for every pixel, and so would a broken bundle. "
        "Check the model's MEAN and STD, and give images that hold its other classes"
    )


def _names(bundles: Sequence[Bundle]) -> list[str]:
    """Name each bundle by its precision, plus the end of its path if two share a precision."""
    names = []
    for bundle in bundles:
        precision, parts = bundle.manifest.precision, bundle.folder.parts
        twins = [x.folder.parts for x in bundles if x.manifest.precision == precision]
        depth = next(n for n in range(1, 999) if [x[-n:] for x in twins].count(parts[-n:]) == 1)
        names.append(f"{precision} ({'/'.join(parts[-depth:])})" if len(twins) > 1 else precision)
    return names


def _drop(tally: Tally, at: int, is_classifier: bool) -> tuple[float, float, float]:
    if tally.is_labelled:
        counts = np.stack(tally.counts, 1)
    else:  # as one class, whose IoU is then the agreement
        same = np.array([agreeing for agreeing, _ in tally.runs]).T
        lengths = np.broadcast_to([length for _, length in tally.runs], same.shape)
        counts = np.stack([same, lengths, lengths], -1)[..., None]
    return metrics.paired_drop(counts[0], counts[at], is_classifier)


def _row(
    tally: Tally,
    at: int,
    bundle: Bundle,
    name: str,
    runner: Runner,
    milliseconds: float,
    judgement: Judgement | None,
) -> Row:
    score = second = None
    total, class_iou = tally.by_class[at], []
    if tally.is_labelled and runner.model.is_segmenter:
        ious = metrics.class_iou(total)
        score, second = float(np.nanmean(ious)), float(100 * total[0].sum() / total[2].sum())
        class_iou = [None if np.isnan(each) else each for each in ious.tolist()]
    elif tally.is_labelled:
        score, second = (float(100 * x / total[2].sum()) for x in (total[0].sum(), tally.top5[at]))
    dropped = judgement if tally.is_labelled else None
    return Row(
        name,
        bundle.folder.name,
        bundle.manifest.precision,
        runner.model.backend.name,
        judgement.verdict if judgement else None,
        score,
        second,
        class_iou,
        dropped.drop if dropped else None,
        (dropped.low, dropped.high) if dropped else None,
        agreement=float(100 * np.mean([each[at] for each in tally.agreement])),
        megabytes=(bundle.folder / GRAPH).stat().st_size / 1e6,
        milliseconds=milliseconds,
        int8_share=100 * bundle.manifest.int8_share,
        bundle_id=bundle.manifest.id,
    )


def _classes(tally: Tally, labels: list[str], judged: int) -> list[ClassRow]:
    scores = metrics.class_iou(tally.by_class).T.tolist()  # (classes, bundles)
    rows = [
        ClassRow(labels[at], int(tally.class_images[at]), each, each[0] - each[judged])
        for at, each in enumerate(scores)
        if tally.class_images[at]
    ]
    return sorted(rows, key=lambda row: (-row.drop, row.scores[judged]))


def _latencies(runners: Sequence[Runner]) -> list[float]:
    runs = [
        partial(model.infer, np.full((1, *model.manifest.size, 3), 128, np.uint8))
        for model in (each.as_deployed() for each in runners)
    ]
    return [each.percentile_ms(50) for each in measure(*runs, seconds=0.5)]


def _notes(bundles: Sequence[Bundle], backend: str, left_out: int, labelled: bool) -> list[str]:
    reference = bundles[0].manifest
    inputs = {(x.manifest.weights.digest, x.manifest.size, x.manifest.fit) for x in bundles}
    notes = []
    if left_out:
        notes.append(f"{left_out:,} more images are left out, since INT8 was calibrated on them.")
    if not labelled:
        notes.append(
            "The images have no labels, so only agreement is measured. Accuracy may drop by less, "
            "since an answer that changes may have been wrong."
        )
    if reference.precision != "fp32":
        notes.append(f"The reference is {reference.precision}: no fp32 bundle was given.")
    if len(inputs) > 1:
        notes.append(
            "The bundles differ in weights or input, so the drop is not precision's alone."
        )
    if uses_cpu(backend):
        notes.append(
            "On the CPU, FP16 is simulated by rounding after every op, and latencies say nothing "
            "of a GPU."
        )
    notes += [each.manifest.weights.notice for each in bundles if each.manifest.weights.notice]
    return list(dict.fromkeys(notes))
