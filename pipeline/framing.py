"""How frames are resized: as the user chose, or as the exporter stated, or as is usual."""

from dataclasses import dataclass, replace

from tokenrt.errors import TokenrtError, check_crop
from tokenrt.pipeline.stated.facts import Resizing
from tokenrt.preprocess import DEFAULT_RESIZE, USUAL_FITS, Fit
from tokenrt.types import Resize, Task


@dataclass(frozen=True)
class Framing:
    """The resize options. `fit` takes the task, which is known only once an ONNX file is read."""

    resize: Resize | None
    crop: float | None
    stated: Resizing | None

    def fit(self, task: Task) -> Fit:
        fit = self._uncropped(task)
        if self.crop is not None:
            check_crop(self.crop)
            if fit.resize == "letterbox":
                raise TokenrtError("RESIZE=letterbox keeps the whole frame. Leave CROP out.")
            if self.crop != fit.crop:
                fit = replace(fit, crop=self.crop, interpolation=fit.interpolation or "bilinear")
        if task == "segmentation" and not _covers_frame(fit):
            raise TokenrtError(
                "A segmenter's mask covers the whole frame, so its RESIZE is stretch, with no CROP."
            )
        return fit

    def _uncropped(self, task: Task) -> Fit:
        stated = self.stated and self.stated.fit
        if stated and (task == "classification" or _covers_frame(stated)):
            return stated if self.resize in (None, stated.resize) else USUAL_FITS[self.resize]
        if self.stated and not self.resize:
            wanted = stated.describe() if stated else self.stated.description
            choices = "stretch" if task == "segmentation" else "crop, stretch or letterbox"
            raise TokenrtError(
                f"By {self.stated.origin}, this model takes {wanted}, which tokenrt does not do "
                f"for {task}. Give RESIZE={choices}, and check the result with a report."
            )
        return USUAL_FITS[self.resize or DEFAULT_RESIZE[task]]


def _covers_frame(fit: Fit) -> bool:
    return fit.resize == "stretch" and fit.crop == 1
