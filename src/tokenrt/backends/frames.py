"""Frames on the GPU: a batch is one graph launch and one wait, from its upload to its overlays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product, starmap

import numpy as np

from tokenrt.backends import CONFIDENCE, Backend
from tokenrt.backends.replaying import ReplayingBackend
from tokenrt.bundle import Bundle
from tokenrt.cuda.frames.operations import FrameOperations, Tint
from tokenrt.cuda.frames.pool import PinnedImage, PinnedPool
from tokenrt.cuda.frames.rehearsal import Rehearsal
from tokenrt.cuda.frames.tables import Pass, Shape, resize_plan
from tokenrt.cuda.gpu import Gpu, find_gpu
from tokenrt.cuda.launcher import load_kernels
from tokenrt.cuda.operations import Operation
from tokenrt.paint import Paint
from tokenrt.preprocess import check_frame
from tokenrt.utils.console import say

LARGEST_SIDE = 8192  # larger frames are left to the CPU
MOST_BYTES = 2**29  # the size of each pinned pool; what does not fit is left to the CPU
# Grey levels of difference from the CPU: two because the GPU rounds less often, and one because
# the CPU's own result varies with its instruction set.
ALLOWED_LEVELS = 3


@dataclass
class Staged:
    """A frame in pinned memory. After its run it holds only its picture, if the GPU drew one."""

    frame: PinnedImage | None
    passes: list[Pass]
    picture: np.ndarray | None = None


class GpuFrames:
    def __init__(self, bundle: Bundle, backend: ReplayingBackend, gpu: Gpu) -> None:
        self._backend, self._manifest, self._gpu = backend, bundle.manifest, gpu
        kernels = bundle.compiled.frame_kernels
        launcher = load_kernels(bundle, gpu.sm, kernels.values())
        self._operations = FrameOperations(launcher, kernels, backend.stream)
        self._frames, self._pictures = PinnedPool(MOST_BYTES), PinnedPool(MOST_BYTES)
        # The first frame decides both of these. `is_mapped` is indexed by whether we tint.
        self._matches_cpu: bool | None = None
        self.is_mapped = {False: False, True: False}

    def close(self) -> None:
        """Close the backend first, since that waits for any run in progress."""
        for each in (self._frames, self._pictures, self._operations):
            each.close()

    def stage(self, frame: np.ndarray) -> Staged | None:
        """Copy a frame to pinned memory. Returns None if the CPU must prepare it instead."""
        if check_frame(frame) == 1 or max(frame.shape) > LARGEST_SIDE:
            return None
        shape = frame.shape[0], frame.shape[1], frame.shape[2]
        if self._matches_cpu is None:
            self._rehearse(shape)
        if not self._matches_cpu:
            return None
        box, passes = resize_plan(shape, self._manifest.fit, self._manifest.size)
        if not (pinned := self._frames.take(frame[box].shape)):
            return None
        np.copyto(np.asarray(pinned), frame[box])
        return Staged(pinned, passes)

    def run(
        self,
        inputs: Sequence[np.ndarray | Staged],
        outputs: Sequence[str],
        paint: Paint | None = None,
        least_confidence: float = 0,
    ) -> dict[str, np.ndarray]:
        """Arrays in `inputs` are already prepared. With `paint`, staged frames get pictures."""
        backend, is_mapped = self._backend, self.is_mapped[paint is not None]
        before, after, pictures = list[Operation](), list[Operation](), []
        with backend.in_use():
            for at, given in enumerate(inputs):
                if not isinstance(given, Staged):
                    before.append(backend.upload_of(given[None], at))
                    continue
                frame, image = given.frame, backend.address("images", at)
                assert frame, "a staged frame runs once"
                before += self._operations.resizing(frame, given.passes, at, image, is_mapped)
                if paint and (picture := self._pictures.take((*frame.shape[:2], 3))):
                    tint = self._tint(paint, least_confidence, at)
                    after += self._operations.tinting(frame, picture, tint, at, is_mapped)
                    pictures.append((given, picture))
            answers = backend.run_between(before, len(inputs), outputs, after)
        for given, picture in pictures:  # copied only if its lines are padded
            given.picture = np.ascontiguousarray(picture)
        for given in inputs:
            if isinstance(given, Staged):
                given.frame = None
        return answers

    def max_difference(self, shape: Shape) -> int:
        """The largest difference from the CPU on noise, over both mapped and copied memory."""
        with self._backend.in_use():
            rehearsal = self._rehearsal(shape)
            return max(starmap(rehearsal.max_difference, product(rehearsal.uses, (True, False))))

    def _rehearsal(self, shape: Shape) -> Rehearsal:
        return Rehearsal(self._operations, self._manifest, shape, self._backend.stream)

    def _tint(self, paint: Paint, least_confidence: float, at: int) -> Tint:
        backend, mask = self._backend, self._backend.ports["mask"]
        confidence = backend.address(CONFIDENCE, at) if least_confidence else 0
        size, class_bytes = (mask.shape[0], mask.shape[1]), np.dtype(mask.dtype).itemsize
        address = backend.address("mask", at)
        return Tint(paint, address, size, class_bytes, confidence, least_confidence)

    def _rehearse(self, shape: Shape) -> None:
        """Chooses between mapping and copying, and checks the kernels against the CPU."""
        with self._backend.in_use():
            if self._matches_cpu is not None:  # another camera came first
                return
            rehearsal = self._rehearsal(shape)
            for is_tinted in rehearsal.uses if self._gpu.is_integrated else ():
                timed = partial(rehearsal.microseconds, is_tinted)
                self.is_mapped[is_tinted] = min((True, False), key=timed)
            levels = max(
                rehearsal.max_difference(use, self.is_mapped[use]) for use in rehearsal.uses
            )
            self._matches_cpu = levels <= ALLOWED_LEVELS
            if not self._matches_cpu:
                say(f"The GPU's resize or tint is {levels} grey levels off, so the CPU does both.")


def open_frames(bundle: Bundle, backend: Backend) -> GpuFrames | None:
    """None if this backend's frames are left to the CPU."""
    if not isinstance(backend, ReplayingBackend):
        return None
    gpu = find_gpu()
    if not bundle.compiled.cubins_for(gpu.sm):
        return None
    if not bundle.compiled.frame_kernels:
        say("This bundle is from an earlier tokenrt, so the CPU resizes its frames. Make it again.")
        return None
    return GpuFrames(bundle, backend, gpu)
