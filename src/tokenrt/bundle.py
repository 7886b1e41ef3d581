"""A bundle: the portable folder that the host makes and the device turns into an engine."""

import filecmp
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from tokenrt.addresses import refuse_address
from tokenrt.errors import TokenrtError, check_crop, check_input_limits
from tokenrt.files import digest, file_digest
from tokenrt.kernels import format1
from tokenrt.kernels.plan import Compiled
from tokenrt.preprocess import DEFAULT_RESIZE, USUAL_FITS, Fit, Resize, Size, Task

FORMAT = 3  # the newest that opens. Format 3 adds `own_fit`; a bundle without one is written as 2
MANIFEST, GRAPH, PROBE, PRECISION = "manifest.json", "model.onnx", "probe.npz", "precision.json"
PLANS, CONSTANTS = "plans.json", "constants.bin"

Precision = Literal["fp32", "fp16", "int8"]
Plugins = Literal["auto", "on", "off"]


@dataclass(frozen=True)
class Weights:
    origin: Literal["demo", "pretrained", "user", "random"]
    name: str
    digest: str
    notice: str = ""  # a limit on their use

    def describe(self, classes: int) -> str:
        return {
            "demo": f"{classes}-class DEMO weights",
            "pretrained": f"the pretrained weights {self.name}",
            "user": f"your weights, {self.name}",
            "random": "RANDOM weights, for timing only",
        }[self.origin]


@dataclass(frozen=True)
class LayerSummary:
    name: str
    precision: Precision
    multiply_adds: int
    sensitivity: float | None = None  # logit noise when this layer alone is INT8


@dataclass(frozen=True)
class Manifest:
    format: int
    model: str
    task: Task
    precision: Precision
    size: Size
    batch: int
    labels: Annotated[list[str], msgspec.Meta(min_length=1)]
    mean: tuple[float, ...]  # RGB, of pixels in 0 to 1; applied inside the graph
    std: tuple[float, ...]
    weights: Weights
    plugins: Plugins
    layers: list[LayerSummary]
    calibration_images: list[str]  # hashes of all that INT8 was fitted to, which reports leave out
    notes: list[str]
    inputs: dict[str, str]  # a hash of all that went in
    files: dict[str, str]
    without_kernel: list[str] = field(default_factory=list)  # why it is not one launch plan
    resize: Resize | None = None  # None in format 1
    multi_label: bool = False  # each class has a probability of its own, by a sigmoid
    own_fit: Fit | None = None  # where it is not the usual one for `resize`

    @property
    def fit(self) -> Fit:
        return self.own_fit or USUAL_FITS[self.resize or DEFAULT_RESIZE[self.task]]

    @property
    def int8_share(self) -> float:
        int8 = sum(layer.multiply_adds for layer in self.layers if layer.precision == "int8")
        return int8 / max(1, sum(layer.multiply_adds for layer in self.layers))

    def describe(self) -> str:
        return f"{self.model} at {self.precision}, with {self.weights.describe(len(self.labels))}"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    compiled: Compiled = field(default_factory=Compiled)

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in (MANIFEST, *self.manifest.files)]

    @property
    def has_unbuilt_edit(self) -> bool:
        """Whether its precision file says something else than the graph was made from."""
        path = self.folder / PRECISION
        return path.is_file() and file_digest(path) != self.manifest.files.get(PRECISION)

    def read(self, name: str) -> bytes:
        """A file that the manifest lists, checked against its hash."""
        path = self.folder / name
        if not path.resolve().is_relative_to(self.folder):
            raise TokenrtError(f"{self.folder / MANIFEST} leads outside its folder, to {name}.")
        content = path.read_bytes() if path.is_file() else None
        if content is None or digest(content) != self.manifest.files.get(name):
            raise TokenrtError(f"{path} is missing or damaged. Copy or make the bundle again.")
        return content


def encode_manifest(manifest: Manifest) -> bytes:
    return msgspec.json.format(msgspec.json.encode(manifest), indent=1)


def open_bundle(folder: Path | str) -> Bundle:
    refuse_address(folder, "A bundle's folder")
    folder = Path(folder).resolve()
    path = folder / MANIFEST
    if not path.is_file():
        raise TokenrtError(f"{folder} is not a bundle: it has no {MANIFEST}. Run `make engine`.")
    content = path.read_bytes()
    _refuse_nested(path)
    try:
        if msgspec.json.decode(content, type=_Version).format > FORMAT:
            raise TokenrtError("it is from a newer tokenrt. Upgrade to open it")
        manifest = msgspec.json.decode(content, type=Manifest)
        check_input_limits(manifest.size, manifest.batch)
        check_crop(manifest.fit.crop)
        compiled = _read_compiled(Bundle(folder, manifest), content)
        _check_references(manifest, compiled)
    except (msgspec.MsgspecError, UnicodeDecodeError, TokenrtError) as error:
        raise TokenrtError(f"Cannot use {path}: {str(error).rstrip('.')}.") from error
    return Bundle(folder, manifest, compiled)


def _refuse_nested(manifest: Path) -> None:
    """`cp -r new old` puts the new bundle inside the old one, whose weights would then run on."""
    for inner in manifest.parent.glob(f"[!.]*/{MANIFEST}"):
        is_newer = inner.stat().st_ctime >= manifest.stat().st_ctime  # a copy may keep its mtime
        if is_newer and inner.with_name(PROBE).exists() and not filecmp.cmp(inner, manifest, False):
            raise TokenrtError(
                f"{manifest.parent} holds a newer bundle, {inner.parent.name}, as `cp -r` into an "
                "existing folder leaves it. Move that one out, and put it in this one's place if "
                "it is the one to run."
            )


@dataclass(frozen=True)
class _Version:
    format: int


def _read_compiled(bundle: Bundle, manifest: bytes) -> Compiled:
    if bundle.manifest.format == 1:
        return format1.read_compiled(manifest)
    return msgspec.json.decode(bundle.read(PLANS), type=Compiled)


def _check_references(manifest: Manifest, compiled: Compiled) -> None:
    for name in (*manifest.files, *(cubin.file for cubin in compiled.cubins)):
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise TokenrtError(f"{name!r} leads outside the bundle")
    if not {GRAPH, PROBE} <= set(manifest.files):
        raise TokenrtError(f"it does not list {GRAPH} and {PROBE}")
