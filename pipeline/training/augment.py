"""Random views of training examples."""

import cv2
import numpy as np

from tokenrt.data.classes import VOID
from tokenrt.preprocess import USUAL_FITS, preprocess, resize, resize_mask
from tokenrt.types import Size

CROP = 256  # segmenters train on crops of at most this side


def classification_view(
    image: np.ndarray, size: Size, random: np.random.Generator, mirror: bool
) -> np.ndarray:
    area, aspect = random.uniform(0.45, 1), np.exp(random.uniform(-0.25, 0.25))
    shares = np.sqrt([area / aspect, area * aspect]).clip(max=1)
    height, width = np.ceil(shares * image.shape[:2]).astype(int)
    top, left = random.integers(0, np.subtract(image.shape[:2], (height, width)) + 1)
    view = preprocess(image[top : top + height, left : left + width], USUAL_FITS["crop"], size)
    return _relight(view[:, ::-1] if random.random() < 0.5 * mirror else view, random)


def segmentation_view(
    image: np.ndarray, mask: np.ndarray, size: Size, random: np.random.Generator, mirror: bool
) -> tuple[np.ndarray, np.ndarray]:
    crop = np.minimum(size, CROP)
    height, width = np.maximum(np.multiply(size, np.exp(random.uniform(-0.3, 0.4))), crop)
    zoomed = (int(height), int(width))
    image, mask = resize(image, zoomed), resize_mask(mask, zoomed)
    centre = random.integers(0, zoomed)
    present = np.setdiff1d(mask[::2, ::2], [VOID])
    if len(present) and random.random() < 0.5:  # rare classes get their share of crops
        centre = random.choice(np.argwhere(mask == random.choice(present)))
        centre = centre + random.integers(-crop // 3, crop // 3)
    top, left = np.clip(centre - crop // 2, 0, zoomed - crop)
    window = np.s_[top : top + crop[0], left : left + crop[1]]
    step = random.choice([1, -1 if mirror else 1])
    return _relight(image[window][:, ::step], random), mask[window][:, ::step].copy()


def _relight(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Exposure, gamma and a little white balance, through one table for each channel."""
    levels = np.linspace(0, 1, 256)[:, None] ** np.exp(random.uniform(-0.3, 0.3))
    gains = np.exp(random.uniform(-0.3, 0.3) + random.uniform(-0.06, 0.06, 3))
    return cv2.LUT(image, (255 * levels * gains).clip(0, 255).round().astype(np.uint8)[None])
