"""Polygons as pixels."""

from pathlib import Path

import cv2
import numpy as np

from tokenrt.data.images import open_upright


def blank_mask(image: Path) -> np.ndarray:
    with open_upright(image) as opened:
        return np.zeros(opened.size[::-1], np.uint8)


def fill(mask: np.ndarray, points: np.ndarray, index: int) -> None:
    """Fill the pixels whose centres are inside. Draw at 4x, as OpenCV also fills the outline."""
    if len(points) < 3:
        return
    low = np.floor(points.min(0)).astype(int).clip(0, mask.shape[::-1])
    high = np.ceil(points.max(0)).astype(int).clip(0, mask.shape[::-1])
    window = mask[low[1] : high[1], low[0] : high[0]]
    if window.size:
        fine = np.zeros(np.multiply(window.shape, 4), np.uint8)
        cv2.fillPoly(fine, [np.rint((points - low) * 4).astype(np.int32)], (1,))
        window[fine[2::4, 2::4] > 0] = index


def fill_box(mask: np.ndarray, corners: np.ndarray, index: int) -> None:
    (left, top), (right, bottom) = corners.min(0), corners.max(0)
    fill(mask, np.array([[left, top], [right, top], [right, bottom], [left, bottom]]), index)
