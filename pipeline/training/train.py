"""`make train`: a labelled folder in, weights that describe themselves out."""

import shlex
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import torch

from tokenrt.calib.images import sample_images
from tokenrt.calib.policy import calibrate
from tokenrt.calib.tolerance import Tolerances
from tokenrt.data.datasets import Dataset
from tokenrt.data.images import fingerprint
from tokenrt.errors import TokenrtError
from tokenrt.pipeline.catalogue import ModelSpec
from tokenrt.pipeline.imagenet import with_names
from tokenrt.pipeline.models.network import Network, new_network, normalise
from tokenrt.pipeline.models.weights import load_network, save_network
from tokenrt.pipeline.stages.export import export_network
from tokenrt.pipeline.stages.rewrite import rewrite
from tokenrt.pipeline.training.loop import Settings, fit
from tokenrt.pipeline.training.splits import open_splits
from tokenrt.pipeline.training.warm_start import start_from_file, start_from_imagenet
from tokenrt.pipeline.weights_card import is_safetensors, notice_of, read_card
from tokenrt.preprocess import preprocess
from tokenrt.result import ResultMaker
from tokenrt.types import Size
from tokenrt.utils.console import progress, say, stage
from tokenrt.utils.files import claiming, digest, file_digest, is_stream

LARGEST_DEFAULT_PIXELS = 512 * 512


def train(
    spec: ModelSpec,
    data: Path,
    out: Path,
    start: Path | None = None,
    size: Size | None = None,
    settings: Settings = Settings(),  # noqa: B008 (it is frozen)
) -> None:
    if not is_safetensors(out):
        raise TokenrtError(f"OUT must end in .safetensors, not {out.name}.")
    with claiming(out):
        if out.exists() and not is_stream(out):
            raise TokenrtError(f"{out} exists. Give another OUT, or remove it.")
        _train(spec, data, out, start, size, settings)


def _train(
    spec: ModelSpec,
    data: Path,
    out: Path,
    start: Path | None,
    size: Size | None,
    settings: Settings,
) -> None:
    training, validation = splits = open_splits(data, spec.task)
    contents, sizes = _survey(training)
    contents += _survey(validation)[0]
    start_size = read_card(start).get("size") if start else None
    size = size or (tuple(start_size) if start_size else _default_size(spec, sizes))
    torch.manual_seed(0)
    network = new_network(spec, with_names(training.classes), size)
    if start:
        start_from_file(network, start)
        network = replace(network, notice=notice_of(spec, start))
    else:
        picks = np.random.default_rng(0).permutation(len(training))[:128]
        images = np.stack([preprocess(training.read(at)[0], spec.fit, size) for at in picks])
        start_from_imagenet(network, normalise(images))
    checkpoint = out.with_suffix(".resume")
    run_key = digest(
        spec.name, size, vars(settings), network.labels, contents, start and file_digest(start)
    )
    score = fit(network, splits, settings, checkpoint, run_key)
    save_with_ranges(network, [example.path for example in training.examples], out)
    checkpoint.unlink(missing_ok=True)
    metric = "top-1" if spec.task == "classification" else "mIoU"
    say(f"Wrote {out}: {score:.2f} {metric} on the validation images.")
    if network.notice:
        say(network.notice)
    say(f"Next: make engine WEIGHTS={shlex.quote(str(out))}")


def save_with_ranges(network: Network, images: list[Path], out: Path) -> None:
    """The ranges are measured on the weights as they are stored, rounded to FP16."""
    with tempfile.TemporaryDirectory() as folder, stage("Calibrating INT8"):
        save_network(network, scratch := Path(folder, out.name))
        try:
            sample = sample_images(images, network.spec.fit, network.size)
        except TokenrtError as error:
            say(f"  The weights carry no INT8 ranges. {error}")
            save_network(network, out)
            return
        stored = load_network(network.spec, scratch)
        rewritten = rewrite(export_network(stored).SerializeToString())[0]
        results = ResultMaker(stored.labels, False)
        probe = Tolerances.measured(rewritten, stored.size)
        calibration = calibrate(rewritten, sample.images, results, probe)
        calibration = msgspec.structs.replace(calibration, images=sample.fingerprints)
        say(f"  {calibration.verdict}")
        save_network(replace(stored, ranges=msgspec.json.decode(calibration.encode())), out)


def _survey(dataset: Dataset) -> tuple[str, np.ndarray]:
    """Read everything once, so that a bad file stops the run now. Gives a hash and the sizes."""
    hashes, sizes = [], []
    for index in progress(range(len(dataset)), "reading"):
        image, truth = dataset.read(index)
        hashes.append(digest(fingerprint(image), truth.tobytes()))
        sizes.append(image.shape[:2])
    return digest(hashes), np.array(sizes)


def _default_size(spec: ModelSpec, sizes: np.ndarray) -> Size:
    if spec.task == "classification":
        return spec.default_size
    typical = np.median(sizes, 0)
    typical *= min(1, np.sqrt(LARGEST_DEFAULT_PIXELS / typical.prod()))
    height, width = np.maximum(2, np.rint(typical / spec.stride)).astype(int) * spec.stride
    return int(height), int(width)
