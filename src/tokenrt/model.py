"""A loaded bundle: frames in, results out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokenrt.backends import CONFIDENCE, Backend
from tokenrt.backends.frames import GpuFrames, Staged
from tokenrt.bundle.manifest import Manifest
from tokenrt.errors import TokenrtError
from tokenrt.paint import Paint
from tokenrt.preprocess import preprocess
from tokenrt.result import UNLABELLED, Result, ResultMaker
from tokenrt.types import Size


class Model:
    """A bundle that is ready to run. `tokenrt.load` makes one. Threads may share it.

    `labels` are the classes' names, by index. `manifest` describes the bundle.
    """

    def __init__(
        self, manifest: Manifest, backend: Backend, frames: GpuFrames | None = None
    ) -> None:
        self.manifest, self.backend, self.gpu_frames = manifest, backend, frames
        self.result = ResultMaker(manifest.labels, manifest.multi_label, manifest.id)
        self.labels = self.result.labels

    def close(self) -> None:
        """Free its graphs, kernels and memory now. Results stay valid, and it runs no more."""
        self.backend.close()
        if self.gpu_frames:
            self.gpu_frames.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{self.manifest.describe()}, on {self.backend.name}"

    @property
    def is_segmenter(self) -> bool:
        return self.manifest.task == "segmentation"

    def predict(
        self, frame: np.ndarray, confidence: bool = False, min_confidence: float = 0
    ) -> Result:
        """Runs one frame: a BGR, BGRA or grey uint8 array of any size, as OpenCV gives it.

        For a segmenter, `confidence` also fetches each pixel's probabilities, and pixels whose
        confidence is under `min_confidence` get 255 in the mask.
        """
        return self.predict_batch([frame], confidence, min_confidence)[0]

    def predict_batch(
        self, frames: Sequence[np.ndarray], confidence: bool = False, min_confidence: float = 0
    ) -> list[Result]:
        """As `predict`, for a list of any length. It runs `BATCH` frames at a time."""
        self.check_min_confidence(min_confidence)
        if isinstance(frames, np.ndarray) and _may_be_one_frame(frames):
            raise TokenrtError(
                f"predict_batch takes a list of frames, and got what looks like one, of shape "
                f"{frames.shape}. Call predict(frame), or give [frame]."
            )
        results = []
        for start in range(0, len(frames), self.manifest.batch):
            batch = frames[start : start + self.manifest.batch]
            staged = list(map(self.stage, batch))
            sizes = [frame.shape[:2] for frame in batch]
            results += self.answer(staged, sizes, confidence, min_confidence)
        return results

    def check_min_confidence(self, least: float) -> None:
        if not 0 <= least <= 1:
            raise TokenrtError(f"MIN_CONFIDENCE is {least:g}; it must be 0 to 1.")
        if least and not self.is_segmenter:
            raise TokenrtError("MIN_CONFIDENCE is for a segmenter's pixels; this is a classifier.")

    def prepare(self, frame: np.ndarray) -> np.ndarray:
        """The frame as the network takes it: (height, width, 3) BGR uint8, at the bundle's size."""
        return preprocess(frame, self.manifest.fit, self.manifest.size)

    def stage(self, frame: np.ndarray) -> np.ndarray | Staged:
        """The frame in pinned memory, where the GPU can resize it; or else the network's input."""
        return (self.gpu_frames and self.gpu_frames.stage(frame)) or self.prepare(frame)

    def infer(self, images: np.ndarray) -> np.ndarray:
        """Run prepared images, and return their logits or their masks at the network's size."""
        name = "mask" if self.is_segmenter else "logits"
        output = self.backend.run(images, [name])[name]
        return output.astype(np.uint8, copy=False) if self.is_segmenter else output

    def answer(
        self,
        staged: Sequence[np.ndarray | Staged],
        sizes: Sequence[Size],
        confidence: bool = False,
        min_confidence: float = 0,
        paint: Paint | None = None,
    ) -> list[Result]:
        """Run one batch. With `paint`, the GPU also tints each staged frame, where it can."""
        names = self._outputs_for(confidence, min_confidence)
        if self.gpu_frames:
            if not self.is_segmenter or (min_confidence and CONFIDENCE not in names):
                paint = None
            elif paint and self.result.repeats:
                paint = paint.following(self.result.merged)
            outputs = self.gpu_frames.run(staged, names, paint, min_confidence)
        else:
            outputs = self.backend.run(np.array(staged), names)
        results = []
        for at, size in enumerate(sizes):
            own = {name: each[at] for name, each in outputs.items()}
            result = self.result(own[names[0]], size)
            if self.is_segmenter:
                result = replace(
                    result, scores=own.get("logits"), confidence_map=own.get(CONFIDENCE)
                )
            if min_confidence:
                sure, scores = result.small_confidence, result.scores if confidence else None
                mask = np.where(sure < min_confidence, np.uint8(UNLABELLED), result.output)
                result = replace(result, output=mask, scores=scores, confidence_map=sure)
            results.append(result)
        return results

    def _outputs_for(self, confidence: bool, min_confidence: float) -> list[str]:
        """Only what is needed is copied from the GPU."""
        if not self.is_segmenter:
            return ["logits"]
        if not (confidence or min_confidence):
            return ["mask"]
        # The kernel's confidence is a plain softmax's, which merged or independent classes are not.
        is_softmax = not (self.result.repeats or self.manifest.multi_label)
        if not (is_softmax and CONFIDENCE in self.backend.outputs):
            return ["mask", "logits"]
        return ["mask", CONFIDENCE, "logits"] if confidence else ["mask", CONFIDENCE]


def _may_be_one_frame(array: np.ndarray) -> bool:
    return array.ndim < 3 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
