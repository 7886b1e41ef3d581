"""A bundle: the portable folder that the host makes and the device turns into an engine."""

import filecmp
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tokenrt.bundle.format1 import read_compiled as read_format_1
from tokenrt.bundle.launch_plan import Compiled
from tokenrt.bundle.manifest import FORMAT, Manifest
from tokenrt.errors import TokenrtError, check_crop, check_input_limits
from tokenrt.utils.files import digest, file_digest
from tokenrt.utils.urls import refuse_address

MANIFEST, GRAPH, PROBE, PRECISION = "manifest.json", "model.onnx", "probe.npz", "precision.json"
PLANS, CONSTANTS = "plans.json", "constants.bin"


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
        return read_format_1(manifest)
    return msgspec.json.decode(bundle.read(PLANS), type=Compiled)


def _check_references(manifest: Manifest, compiled: Compiled) -> None:
    for name in (*manifest.files, *(cubin.file for cubin in compiled.cubins)):
        if Path(name).is_absolute() or ".." in Path(name).parts or "\0" in name:
            raise TokenrtError(f"{name!r} leads outside the bundle")
    if not {GRAPH, PROBE} <= set(manifest.files):
        raise TokenrtError(f"it does not list {GRAPH} and {PROBE}")
