"""Frames to network inputs and masks back: one path for training, calibration and inference."""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from PIL import Image

from tokenrt.errors import MAX_IMAGE_PIXELS, TokenrtError
from tokenrt.types import Resize, Size, Task

Interpolation = Literal["bicubic", "bilinear", "nearest"]

DEFAULT_RESIZE: dict[Task, Resize] = {"classification": "crop", "segmentation": "stretch"}
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Fit:
    """How a frame becomes the network's input."""

    resize: Resize
    crop: float = 1.0  # the share of each side that is kept, around the centre
    # Pillow's filter, which antialiases. None is OpenCV's bilinear after halving, which is faster.
    interpolation: Interpolation | None = None

    def describe(self) -> str:
        if self.resize == "letterbox":
            return "the whole frame, in its own shape, on black"
        kept = "the whole frame" if self.crop == 1 else f"the middle {self.crop:.1%} of the frame"
        if self.resize == "crop":
            kept = f"the centre, {self.crop:.1%} of the short side"
        return f"{kept}, resized to the input's shape ({self.interpolation or 'bilinear'})"


USUAL_FITS: dict[Resize, Fit] = {
    "crop": Fit("crop", 224 / 256, "bicubic"),  # as ImageNet is evaluated
    "stretch": Fit("stretch"),
    "letterbox": Fit("letterbox"),
}


def check_frame(frame: np.ndarray) -> int:
    """Returns its number of channels."""
    if not isinstance(frame, np.ndarray):
        raise TokenrtError(f"A frame must be a NumPy array, not {type(frame).__name__}.")
    if frame.dtype != np.uint8:
        raise TokenrtError(f"A frame must be uint8 (0 to 255), not {frame.dtype}.")
    channels = frame.shape[2] if frame.ndim == 3 else 1
    if frame.ndim not in (2, 3) or channels not in (1, 3, 4) or frame.size == 0:
        raise TokenrtError(f"A frame must be HxW, HxWx3 or HxWx4, not {frame.shape}.")
    if frame.shape[0] * frame.shape[1] > MAX_IMAGE_PIXELS:
        raise TokenrtError(f"A {frame.shape} frame is past the limit, {MAX_IMAGE_PIXELS:,} pixels.")
    return channels


def as_bgr(frame: np.ndarray) -> np.ndarray:
    """A grey, BGR or BGRA uint8 image as BGR."""
    if (channels := check_frame(frame)) == 3:
        return frame
    return cv2.cvtColor(frame, cv2.COLOR_GRAY2BGR if channels == 1 else cv2.COLOR_BGRA2BGR)


def preprocess(frame: np.ndarray, fit: Fit, size: Size) -> np.ndarray:
    """The network's input, (height, width, 3) BGR uint8. Normalisation is in the graph."""
    if fit.interpolation:
        return _resize_and_crop(as_bgr(frame), fit, size)
    return (letterbox if fit.resize == "letterbox" else resize)(as_bgr(frame), size)


def letterbox(frame: np.ndarray, size: Size) -> np.ndarray:
    """The whole frame in its own shape, centred on black."""
    (height, width), (top, left) = letterbox_place(frame.shape[:2], size)
    canvas = np.zeros((*size, 3), np.uint8)
    canvas[top : top + height, left : left + width] = resize(frame, (height, width))
    return canvas


def letterbox_place(given: Size, size: Size) -> tuple[Size, Size]:
    """The frame's size inside the letterbox, and its (top, left) corner."""
    zoom = min(size[0] / given[0], size[1] / given[1])
    height, width = (max(1, round(side * zoom)) for side in given)
    return (height, width), ((size[0] - height) // 2, (size[1] - width) // 2)


def resize(frame: np.ndarray, size: Size) -> np.ndarray:
    for step in resize_steps(frame.shape[:2], size):
        frame = cv2.resize(frame, step[::-1])
    return frame


def resize_steps(given: Size, size: Size) -> list[Size]:
    """Bilinear, after halving each axis until it is within 2x, so that nothing aliases."""
    height, width = (
        now // 2 if now > 2 * wanted else now for now, wanted in zip(given, size, strict=True)
    )
    halved = height, width
    return [size] if halved == given else [halved, *resize_steps(halved, size)]


def resize_mask(mask: np.ndarray, size: Size) -> np.ndarray:
    # INTER_NEAREST would shift the mask by half a source pixel.
    return cv2.resize(mask, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def mask_sources(given: Size, size: Size) -> list[np.ndarray]:
    """The row of the given mask that `resize_mask` takes for each row, and the same for columns."""
    return [
        resize_mask(np.arange(length, dtype=np.int32)[None], (1, wanted))[0]
        for length, wanted in zip(given, size, strict=True)
    ]


def crop_steps(
    given: Size, fit: Fit, size: Size
) -> tuple[list[Size], tuple[float, float, float, float]]:
    """Plan torchvision's resize and centre crop.

    Returns the size after each halving, and the box (left, top, right, bottom) to keep of the last.
    """
    (height, width), halvings = given, []
    full_height, full_width = (int(side / fit.crop + 1e-6) for side in size)
    if fit.resize == "crop":  # the frame keeps its shape
        zoom = max(full_height / height, full_width / width)
        full_height, full_width = int(height * zoom + 1e-6), int(width * zoom + 1e-6)
    top, left = round((full_height - size[0]) / 2), round((full_width - size[1]) / 2)
    while min(height / full_height, width / full_width) >= 4 and fit.interpolation != "nearest":
        # Halving is cheap, and the filter's last 2x hides it.
        height, width = height // 2, width // 2
        halvings.append((height, width))
    y, x = height / full_height, width / full_width
    right, bottom = min((left + size[1]) * x, width), min((top + size[0]) * y, height)
    return halvings, (left * x, top * y, right, bottom)


def _resize_and_crop(frame: np.ndarray, fit: Fit, size: Size) -> np.ndarray:
    """Across and then down, in two calls: Pillow's own order varies with its version."""
    halvings, (left, top, right, bottom) = crop_steps(frame.shape[:2], fit, size)
    for step in halvings:
        frame = cv2.resize(frame, step[::-1])
    reach = 2 * max(1, (bottom - top) / size[0]) + 1  # of the filter, past the box
    first = max(0, int(top - reach))
    lines, (height, width) = frame[first : int(bottom + reach) + 1], size
    method = Image.Resampling[str(fit.interpolation).upper()]
    columns = (left, 0, right, len(lines))
    narrow = Image.fromarray(lines).resize((width, len(lines)), method, columns)
    box = (0, top - first, width, bottom - first)
    return np.asarray(narrow.resize((width, height), method, box))
