"""The model that a video loop runs, which can be changed while it runs."""

from collections.abc import Callable, Sequence
from threading import Lock
from typing import NamedTuple

import numpy as np

from tokenrt.backends.frames import Staged
from tokenrt.errors import TokenrtError
from tokenrt.model import Model
from tokenrt.paint import Paint
from tokenrt.result import Result

Input = np.ndarray | Staged


class PreparedFrame(NamedTuple):
    """A frame's pixels, as one model takes them."""

    image: np.ndarray
    input: Input
    model: Model


class LiveModel:
    """Give it to `run` in place of a model, and then call `change_to` from any other thread."""

    def __init__(self, model: Model) -> None:
        self.model, self.changes, self.refusals = model, 0, 0
        self.admit: Callable[[Model], object] = lambda model: None  # the loop's own checks
        self._running = Lock()
        self._last_image: np.ndarray | None = None

    def close(self) -> None:
        self.model.close()

    def change_to(self, model: Model) -> None:
        """Between two batches, so no frame is lost. It then closes the model that it had.

        If the new one does not suit the loop's options, it raises, and nothing changes.
        """
        if model.is_segmenter != self.model.is_segmenter:
            raise TokenrtError(f"It is for {model.manifest.task}, and the running one is not.")
        self.admit(model)
        if self._last_image is not None:  # a model's first frame is slow, so it is spent here
            model.predict(self._last_image)
        with self._running:
            earlier, self.model = self.model, model
            self.changes += 1
        if earlier is not model:
            earlier.close()

    def prepare(self, image: np.ndarray) -> PreparedFrame:
        model, self._last_image = self.model, image
        try:
            return PreparedFrame(image, model.stage(image), model)
        except TokenrtError:
            if model is self.model:
                raise
        return self.prepare(image)  # that model was closed meanwhile

    def answer(
        self,
        frames: Sequence[PreparedFrame],
        confidence: bool,
        min_confidence: float,
        paint_of: Callable[[Model], Paint | None],
    ) -> list[tuple[Input, Result]]:
        """Frames that were prepared for an earlier model are prepared again."""
        answers: list[tuple[Input, Result]] = []
        with self._running:
            model, paint = self.model, paint_of(self.model)
            for start in range(0, len(frames), model.manifest.batch):
                batch = frames[start : start + model.manifest.batch]
                inputs = [x.input if x.model is model else model.stage(x.image) for x in batch]
                sizes = [each.image.shape[:2] for each in batch]
                results = model.answer(inputs, sizes, confidence, min_confidence, paint)
                answers += zip(inputs, results, strict=True)
        return answers
