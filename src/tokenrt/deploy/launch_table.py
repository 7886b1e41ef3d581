"""model.bin: a tuned bundle as a flat table of launches, for one GPU and one size of frame.

`c/tokenrt.c` declares the same records, and says what each field means.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tokenrt.bundle import Bundle
from tokenrt.bundle.kernels import read_constants
from tokenrt.bundle.launch_plan import Addresses, Cubin, TacticChoice, aligned
from tokenrt.cuda.frames.operations import resize_launches
from tokenrt.cuda.frames.pool import SLACK
from tokenrt.cuda.frames.tables import Box, Shape, pitch_of, resize_plan
from tokenrt.cuda.gpu import Gpu
from tokenrt.cuda.launcher import OVERLAP_DRIVER, Launcher
from tokenrt.cuda.operations import KernelLaunch
from tokenrt.preprocess import mask_sources
from tokenrt.result import ResultMaker
from tokenrt.types import Size
from tokenrt.version import __version__

MAGIC, FORMAT = b"tokenrt\0", 1
HEADER_BYTES = 8 * 64
# The addresses of the two allocations, until the C library knows the real ones.
IN_BUFFERS, IN_CONSTANTS = 1 << 63, 1 << 62
FRAME_CHANNELS = (3, 4)  # of the first two programs, BGR and BGRx
NETWORK_ONLY = len(FRAME_CHANNELS)  # the last program, whose input needs no resizing

Words = Sequence["int | Words"]


@dataclass(frozen=True)
class Program:
    """The launches from a frame to the result. They read its `box`, which is copied to `input`."""

    channels: int
    box: Box
    input: int
    pitch: int
    launches: list[KernelLaunch]

    @property
    def shape(self) -> Shape:
        rows, columns = (each.stop - each.start for each in self.box)
        return rows, columns, self.channels

    def input_from(self, pattern: np.ndarray) -> np.ndarray:
        """The pixels that it reads, when its input is filled by repeating these bytes."""
        rows, columns, channels = self.shape
        return np.resize(pattern, (rows, self.pitch))[:, : columns * channels].reshape(self.shape)


@dataclass(frozen=True)
class ProbeCase:
    program: int
    pattern: np.ndarray
    expected: np.ndarray


class LaunchTable:
    """For a batch of one. Its buffers are one allocation, and its weights and tables another."""

    def __init__(
        self, bundle: Bundle, launcher: Launcher, choices: Sequence[TacticChoice], frame: Size
    ) -> None:
        self._bundle, self._launcher, self.frame = bundle, launcher, frame
        self._buffer_bytes, self._constants = 0, bytearray()
        whole, (height, width) = bundle.compiled.whole, bundle.manifest.size
        assert whole
        plan = bundle.compiled.plan(whole)
        self.output = "mask" if bundle.manifest.task == "segmentation" else "logits"
        asked = whole.outputs.index(self.output)
        self._image = self._reserve(plan.inputs[0].nbytes)
        outputs = [self._reserve(port.nbytes) for port in plan.outputs]
        self._result, self._result_bytes = outputs[asked], plan.outputs[asked].nbytes
        addresses = Addresses(
            [self._image],
            plan.output_addresses(outputs, [asked]),
            self._upload(read_constants(bundle)[whole]),
            self._reserve(plan.workspace),
        )
        network = list(launcher.launches_of(plan, choices, addresses, batch=1))
        self.programs = [self._resizing(channels, network) for channels in FRAME_CHANNELS]
        everything = slice(0, height), slice(0, width)
        self.programs.append(Program(3, everything, self._image, 3 * width, network))

    def encode(self, gpu: Gpu, probes: Iterable[ProbeCase]) -> bytes:
        file, launches = _File(), [x for program in self.programs for x in program.launches]
        cubins = list(dict.fromkeys(launch.cubin for launch in launches))
        oldest_driver = OVERLAP_DRIVER if any(launch.overlaps for launch in launches) else 0
        described: Words = [
            [file.text(gpu.name), gpu.sm, gpu.multiprocessors, oldest_driver],
            self._description(file),
        ]
        kept_bytes = file.size
        executable: Words = [
            [self._buffer_bytes, self._result - IN_BUFFERS, self._result_bytes],
            file.records(self._kernel(file, cubin) for cubin in cubins),
            file.data(bytes(self._constants)),
            file.records(
                [each.program, file.data(each.pattern), file.data(each.expected)] for each in probes
            ),
            [self._program(file, program, cubins) for program in self.programs],
        ]
        return file.finish([kept_bytes, described, executable])

    def _reserve(self, size: int) -> int:
        address = IN_BUFFERS + self._buffer_bytes
        self._buffer_bytes += aligned(size + SLACK)
        return address

    def _upload(self, content: bytes) -> int:
        address = IN_CONSTANTS + len(self._constants)
        self._constants += content.ljust(aligned(len(content)), b"\0")
        return address

    def _resizing(self, channels: int, network: list[KernelLaunch]) -> Program:
        manifest, kernel = self._bundle.manifest, self._bundle.compiled.frame_kernels["resize"]
        (rows, columns), passes = resize_plan((*self.frame, channels), manifest.fit, manifest.size)
        pitch = pitch_of(columns.stop - columns.start, channels)
        source = self._reserve((rows.stop - rows.start) * pitch)
        launches = resize_launches(
            self._launcher, kernel, passes, source, self._image, self._upload, self._reserve
        )
        return Program(channels, (rows, columns), source, pitch, [*launches, *network])

    def _description(self, file: "_File") -> Words:
        manifest, (height, width) = self._bundle.manifest, self.frame
        results = ResultMaker(manifest.labels, manifest.multi_label)
        mask_height, mask_width = manifest.size if self.output == "mask" else (0, 0)
        return [
            [file.text(each) for each in (manifest.describe(), manifest.id, __version__)],
            file.records(map(file.text, results.labels)),
            [width, height, mask_width, mask_height],
            [file.numbers(each.tolist()) for each in mask_sources(manifest.size, self.frame)],
            file.data(results.merged),
        ]

    def _kernel(self, file: "_File", cubin: Cubin) -> Words:
        image = file.data(self._bundle.read(cubin.file))
        return [image, file.text(cubin.entry), cubin.threads, cubin.shared_bytes]

    def _program(self, file: "_File", program: Program, cubins: list[Cubin]) -> Words:
        launches = file.records(
            [cubins.index(each.cubin), each.grid, each.overlaps, file.numbers(each.values)]
            for each in program.launches
        )
        corner, place = [each.start for each in program.box], program.input - IN_BUFFERS
        return [program.channels, corner, program.shape[:2], place, program.pitch, launches]


class _File:
    """What follows the header. Each method adds to it, and returns the span of what it added."""

    def __init__(self) -> None:
        self._body = bytearray()

    @property
    def size(self) -> int:
        return HEADER_BYTES + len(self._body)

    def data(self, content: bytes | np.ndarray) -> tuple[int, int]:
        content = content if isinstance(content, bytes) else content.tobytes()
        self._body += bytes(-self.size % 16)
        start = self.size
        self._body += content
        return start, len(content)

    def text(self, text: str) -> tuple[int, int]:
        return self.data(text.encode(errors="replace") + b"\0")

    def numbers(self, numbers: Sequence[int]) -> tuple[int, int]:
        return self.records([each] for each in numbers)

    def records(self, records: Iterable[Words]) -> tuple[int, int]:
        listed = list(records)  # first, since making a record may add to the file
        return self.data(_packed(listed))[0], len(listed)

    def finish(self, header: Words) -> bytes:
        covered = _packed([self.size, header]) + self._body
        content = MAGIC + _packed([FORMAT, zlib.crc32(covered)]) + covered
        assert len(content) == self.size, "the header is not as long as the C library's"
        return content


def _packed(words: Words) -> bytes:
    return np.array(list(_flattened(words)), "<u8").tobytes()


def _flattened(words: Words) -> Iterator[int]:
    for each in words:
        yield from _flattened(each) if isinstance(each, Sequence) else [int(each)]
