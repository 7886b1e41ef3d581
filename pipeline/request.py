"""The user's options, checked and resolved. Free of torch, so an unchanged build is quick."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from tokenrt import calib
from tokenrt.bundle.manifest import Weights
from tokenrt.bundle.targets import parse_targets
from tokenrt.calib.record import Calibration, read_calibration, to_calibration
from tokenrt.data.class_files import read_labels
from tokenrt.errors import TokenrtError, check_input_limits, check_max_drop
from tokenrt.options import BuildOptions
from tokenrt.pipeline import hub
from tokenrt.pipeline.catalogue import ModelSpec, find_model
from tokenrt.pipeline.framing import Framing
from tokenrt.pipeline.imagenet import imagenet_labels
from tokenrt.pipeline.onnx_file import read_summary
from tokenrt.pipeline.runner import HashedPath
from tokenrt.pipeline.stated import Stated, read_stated
from tokenrt.pipeline.stated.facts import Normalisation
from tokenrt.pipeline.weights_card import DEMO_NOTICE, notice_of, read_card
from tokenrt.preprocess import IMAGENET_MEAN, IMAGENET_STD
from tokenrt.types import Precision, Size
from tokenrt.utils.files import digest, file_digest

IMAGENET = Normalisation(IMAGENET_MEAN, IMAGENET_STD, "MEAN=imagenet")


@dataclass(frozen=True)
class ModelSource:
    """What is exported: a model with its weights, or someone's ONNX file."""

    model: str
    spec: ModelSpec | None
    file: HashedPath | None
    weights: Weights
    size: Size | None
    labels: list[str] | None  # the user's
    normalisation: Normalisation = IMAGENET
    # The rest are for an ONNX file.
    task: str | None = None
    output: str | None = None
    stated: Stated = field(default_factory=Stated)

    @property
    def path(self) -> Path | None:
        return self.file.path if self.file else None

    @property
    def name(self) -> str:
        if self.spec and self.weights.origin in ("user", "random"):
            return f"{self.model}-{Path(self.weights.name).stem}"
        return self.model

    def stored_ranges(self) -> Calibration | None:
        if self.weights.origin == "demo":
            return read_calibration(_demo_ranges(self.model))
        if self.spec and self.path and (ranges := read_card(self.path).get("ranges")):
            return to_calibration(ranges, self.path)
        return None


@dataclass(frozen=True)
class Request:
    source: ModelSource
    options: BuildOptions
    precision: Precision
    folder: Path
    work: Path  # where the stages keep their results; all precisions share it
    data: Path | None = None
    max_drop: float | None = None
    is_folder_chosen: bool = True  # True if OUT gave it, False if it is named after the model

    @property
    def batch(self) -> int:
        return 1 if self.options.batch is None else self.options.batch

    @property
    def framing(self) -> Framing:
        return Framing(self.options.resize, self.options.crop, self.source.stated.resizing)

    @property
    def origin(self) -> str:
        """Tells apart weights files of one name. It is unchanged if they move with the bundle."""
        if self.source.weights.origin != "user" or not self.source.path:
            return self.source.weights.origin
        path = self.source.path
        return digest(os.path.relpath(path.parent.resolve() / path.name, self.folder))


def resolve(
    options: BuildOptions,
    out: Path | None = None,
    data: Path | None = None,
    max_drop: float | None = None,
) -> Request:
    if (data is None) != (max_drop is None):
        raise TokenrtError("DATA and MAX_DROP go together. To calibrate on images, give CALIB.")
    check_max_drop(max_drop)
    source = _onnx_source(options, options.onnx) if options.onnx else _model_source(options)
    has_ranges = options.calib or options.policy or data or source.weights.origin == "random"
    precision = options.precision or ("int8" if has_ranges or source.stored_ranges() else "fp16")
    if precision != "int8" and data:
        raise TokenrtError(f"MAX_DROP steers INT8. To check {precision}, give it to `make report`.")
    if precision == "fp32" and options.plugins == "on":
        raise TokenrtError("The plugins are FP16 and INT8, so PLUGINS=on cannot be met at fp32.")
    folder = (out or Path("engines", f"{source.name}-{precision}")).resolve()
    work = folder.parent / ".tokenrt-work" / source.name
    request = Request(source, options, precision, folder, work, data, max_drop, out is not None)
    parse_targets(options.target)
    if source.spec:
        request.framing.fit(source.spec.task)
    check_input_limits(source.size or (32, 32), request.batch)
    return request


def _model_source(options: BuildOptions) -> ModelSource:
    if extra := {"task", "mean", "std", "onnx_output"}.intersection(options.given):
        raise TokenrtError(f"{extra.pop().upper()} describes an ONNX file; a MODEL has its own.")
    path = Path(options.weights) if options.weights not in (None, "random") else None
    card = read_card(path) if path else {}
    if not (name := options.model or card.get("model")):
        raise TokenrtError("Give MODEL, such as ceit_t, or ONNX=file.")
    spec = find_model(name)
    if card.get("model", name) != name:
        raise TokenrtError(f"{path} holds {card['model']} weights, not {name}. Leave MODEL out.")
    if options.weights == "random":
        weights = Weights("random", "random", name)
    elif path:
        weights = Weights("user", path.name, file_digest(path), notice_of(spec, path))
    elif path := spec.demo_weights:
        weights, card = Weights("demo", path.name, file_digest(path), DEMO_NOTICE), read_card(path)
    elif _demo_ranges(name).exists():
        raise TokenrtError(
            "This is the device's wheel, which has no demo weights. Give WEIGHTS=file, or install "
            "from the repository: pip install '.[host]'"
        )
    elif spec.family == "resnet":
        path = hub.resnet_weights(spec.scale)
        weights = Weights("pretrained", f"timm/{name}.a1_in1k", file_digest(path))
    else:
        official = "Give its official checkpoint as WEIGHTS=file, or train"
        remedy = official if spec.family == "ceit" else "Train"
        raise TokenrtError(
            f"{name} has no weights here; WEIGHTS=random is for timing. {remedy} it:\n"
            f"  make train MODEL={name} DATA=dir OUT={name}.safetensors"
        )
    size = options.size or (tuple(card["size"]) if "size" in card else None)
    if size:
        spec.check_size(size)
    file = HashedPath(path, lambda _: weights.digest) if path else None
    return ModelSource(name, spec, file, weights, size, _labels(options.labels))


def _onnx_source(options: BuildOptions, path: Path) -> ModelSource:
    if options.model or options.weights not in (None, "random"):
        raise TokenrtError("An ONNX file holds its model and weights. Leave MODEL and WEIGHTS out.")
    if not path.is_file():
        raise TokenrtError(f"There is no ONNX file {path}.")
    content_key, metadata = read_summary(path)
    stated, output = read_stated(path, metadata), options.onnx_output
    is_random = options.weights == "random"
    weights = Weights(
        "random" if is_random else "user",
        "random" if is_random else path.name,
        digest(content_key, output) if output else content_key,
    )
    known = stated.normalisation or (IMAGENET if is_random else None)
    return ModelSource(
        path.stem,
        None,
        HashedPath(path, lambda _: content_key),
        weights,
        options.size,
        _labels(options.labels),
        replace(_normalisation(options, known), is_bgr=bool(stated.is_bgr)),
        options.task,
        output,
        stated,
    )


def _labels(file: Path | None) -> list[str] | None:
    if file is None:
        return None
    if str(file).lower() != "imagenet" or file.is_file():
        return read_labels(file)
    if not (labels := imagenet_labels()):
        raise TokenrtError("LABELS=imagenet needs timm's tables: pip install --no-deps timm")
    return labels


def _demo_ranges(model: str) -> Path:
    return Path(calib.__file__).parent / "ranges" / f"{model}.json"


def _normalisation(options: BuildOptions, stated: Normalisation | None) -> Normalisation:
    """MEAN and STD override what the exporter stated. There is no default."""
    mean = options.mean or (stated and stated.mean)
    std = options.std or (stated and stated.std)
    if not (mean and std):
        raise TokenrtError(
            f"Nothing in or beside {options.onnx} says how its input is normalised. Give "
            "MEAN=imagenet if it is as torchvision's; or give both MEAN=R,G,B and STD=R,G,B, for "
            "pixels in 0 to 1. MEAN=0 STD=1 feeds it 0 to 1, and MEAN=0 STD=1/255 0 to 255."
        )
    if min(std) <= 0:
        raise TokenrtError(f"STD is {','.join(map(str, std))}; it must be above 0.")
    if stated and not (options.mean or options.std):
        return stated
    return Normalisation.of(mean, std, "MEAN and STD")
