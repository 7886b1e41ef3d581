"""Where results go. All is checked before the first frame, and no earlier file is lost."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

from tokenrt.errors import TokenrtError
from tokenrt.utils.files import check_not_inputs, claiming, is_claim, is_stream, with_their_folders
from tokenrt.utils.urls import is_rtsp, parse_address, refuse_address
from tokenrt.video.frames import Source
from tokenrt.video.recorder import CODECS
from tokenrt.video.segments import segment_path, series_of
from tokenrt.video.sinks import FRAME_SUFFIXES
from tokenrt.video.style import Style
from tokenrt.video.window import require_display

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm"}
STANDARD_OUTPUT = Path("/dev/stdout")
CLAIM = "frames"  # a folder is claimed by a name inside it, since its parent may be read-only
LEAST_KEPT = 10**6


@dataclass(frozen=True)
class Outputs:
    # A video, an image, a folder of images, or an RTSP address, which may hold a password.
    out: Path | str | None = field(default=None, repr=False)
    results: Path | str | None = None
    masks: Path | str | None = None
    serve: str | int | None = None
    window: bool = False
    segment: float | None = None  # seconds
    keep: int | None = None  # bytes
    style: Style = field(default_factory=Style)

    def __post_init__(self) -> None:
        for name, value in self._named.items():
            refuse_address(value, name.upper())
            if str(value) == "-":
                object.__setattr__(self, name, STANDARD_OUTPUT)
        if self.segment is not None and not self.segment >= 1:
            raise TokenrtError("SEGMENT must be at least 1 s.")
        if self.keep is not None and self.keep < LEAST_KEPT:
            raise TokenrtError("KEEP must be at least 1MB. Write it with its unit, as 20GB.")
        if (self.segment or self.keep) and not self.segmented:
            raise TokenrtError("SEGMENT and KEEP need a video, RESULTS or a folder to write.")

    @property
    def needs_pictures(self) -> bool:
        return bool(self.out or self.window) or self.serve is not None

    @property
    def address(self) -> str | None:
        return self.out if isinstance(self.out, str) and is_rtsp(self.out) else None

    @property
    def paths(self) -> list[Path]:
        return list(self.named_paths.values())

    @property
    def segmented(self) -> list[Path]:
        return [
            path
            for path in (self.paths if self.segment or self.keep else ())
            if not is_stream(path) and path.suffix.lower() not in IMAGE_SUFFIXES
        ]

    @property
    def uses_standard_output(self) -> bool:
        return any(each.exists() and each.samefile(STANDARD_OUTPUT) for each in self.paths)

    @property
    def _named(self) -> dict[str, Path | str]:
        named = {"results": self.results, "masks": self.masks, "out": not self.address and self.out}
        return {name: value for name, value in named.items() if value}

    @property
    def named_paths(self) -> dict[str, Path]:
        return {name: Path(value) for name, value in self._named.items()}

    @property
    def folders(self) -> dict[str, Path]:
        return {
            name: path
            for name, path in self.named_paths.items()
            if (name == "masks" and not is_stream(path)) or (name == "out" and _is_folder(path))
        }

    def of_each(self, sources: Sequence[Source]) -> list["Outputs"]:
        """The outputs of each source. With several, each path gets the source's name or number."""
        if len(sources) == 1:
            return [self]
        if (out := self.named_paths.get("out")) and is_stream(out) and out != Path(os.devnull):
            raise TokenrtError(f"{out} takes one video, and there are {len(sources)} sources.")
        names = [each.name for each in sources]
        keys = [
            n if re.fullmatch(r"[A-Za-z][\w-]*", n) else str(at) for at, n in enumerate(names, 1)
        ]
        return list(map(self._for, keys))

    def _for(self, key: str) -> "Outputs":
        own: dict[str, Path | str] = {
            name: path / key if name in self.folders else path.with_stem(f"{path.stem}-{key}")
            for name, path in self.named_paths.items()
            if not is_stream(path)
        }
        if self.address:
            parts = urlsplit(self.address)
            own["out"] = parts._replace(path=f"{parts.path or '/out'}-{key}").geturl()
        return replace(self, **own)  # type: ignore[arg-type]

    @contextmanager
    def claimed(self, sources: Sequence[Source], limit: int | None) -> Iterator[None]:
        """Check the outputs, and lock them so that no other run can write to them."""
        self.check(sources, limit)
        with ExitStack() as claims:
            for own in self.of_each(sources):
                for name, path in own.named_paths.items():
                    claims.enter_context(claiming(path / CLAIM if name in own.folders else path))
                own._check_folders()  # another run may have filled one meanwhile
            yield

    def check(
        self, sources: Sequence[Source], limit: int | None, inputs: Iterable[Path] = ()
    ) -> None:
        if len({each.resolve() for each in self.paths}) < len(self.paths):
            raise TokenrtError("OUT, RESULTS and MASKS must be different paths.")
        if self.results and Path(self.results).is_dir():
            raise TokenrtError(f"RESULTS must be a file, and {self.results} is a folder.")
        owns = self.of_each(sources)
        read = [*inputs, *(file for source in sources for file in source.files)]
        check_not_inputs([path for own in owns for path in own.paths], read)
        _check_not_segments([path for own in owns for path in own.segmented], read)
        for source, own in zip(sources, owns, strict=True):
            own._check_folders()
            if "out" in own.named_paths.keys() - own.folders:
                _check_out(own.named_paths["out"], source, limit)
        if self.serve is not None:
            parse_address(str(self.serve))
        if self.window:
            require_display()

    def _check_folders(self) -> None:
        for name, folder in self.folders.items():
            if not folder.exists():
                continue
            held = folder.iterdir() if folder.is_dir() else [folder]
            if not all(is_claim(each) or _is_ours(each, name) for each in held):
                raise TokenrtError(
                    f"{folder} holds files that would be overwritten or mixed in. Give a new one."
                )


def _is_folder(out: Path) -> bool:
    return out.is_dir() or not (out.suffix or is_stream(out))


def _is_ours(path: Path, output: str) -> bool:
    """Whether an earlier run wrote this: a frame, a segment or an unfinished file."""
    frame = "[0-9]{6,}" + re.escape(FRAME_SUFFIXES[output])
    return bool(re.fullmatch(rf"{frame}|segment-[0-9]{{6,}}|\.(partial|writing)-.*", path.name))


def _check_out(out: Path, source: Source, limit: int | None) -> None:
    suffix = out.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        if 1 not in (source.count, limit):
            raise TokenrtError(f"{out} holds one frame. Give a video or a folder, or FRAMES=1.")
    elif suffix and suffix not in CODECS:
        raise TokenrtError(
            f"There is no codec for {suffix}. Use {', '.join(CODECS)}, .png or a folder."
        )


def _check_not_segments(outputs: Sequence[Path], inputs: Iterable[Path]) -> None:
    """KEEP would delete an input that is one of an output's earlier segments."""
    series = {series_of(segment_path(path.parent.resolve() / path.name, 0)) for path in outputs}
    for place in with_their_folders(inputs) if series else ():
        if series_of(place) in series:
            raise TokenrtError(f"{place} is the input, or holds it. Give another output.")
