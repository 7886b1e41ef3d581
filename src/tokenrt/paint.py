"""Each class's colour and opacity, and a frame tinted with them."""

import colorsys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from tokenrt.labels import plain
from tokenrt.preprocess import as_bgr, resize_mask

Colour = tuple[int, int, int]  # RGB

# Vehicles and people get bright colours, to stand out from the road.
STREET_COLOURS: dict[str, Colour] = {
    **dict.fromkeys(("road", "street"), (110, 60, 190)),
    **dict.fromkeys(("pavement", "sidewalk"), (235, 130, 220)),
    **dict.fromkeys(("car", "vehicle"), (255, 225, 0)),
    **dict.fromkeys(("person", "pedestrian"), (255, 30, 30)),
    **dict.fromkeys(("bicyclist", "rider"), (255, 130, 0)),
    **dict.fromkeys(("tree", "vegetation"), (30, 170, 50)),
    "sky": (110, 190, 255),
    "building": (140, 95, 60),
}
MIN_DISTANCE = 70  # in RGB, between a street colour in use and a generated colour


@dataclass(frozen=True, eq=False)
class Paint:
    colours: np.ndarray  # (256, 3) BGR
    shown: np.ndarray  # (256,) of 0 and 1
    opacity: float

    @classmethod
    def of(
        cls,
        labels: Sequence[str],
        show: Collection[str] = (),
        opacity: float = 0.5,
        given: Mapping[str, Colour] | None = None,
    ) -> "Paint":
        """The class names in `show` and `given` must be normalised with `plain`."""
        names, known = list(map(plain, labels)), STREET_COLOURS | dict(given or {})
        taken = [known[name] for name in names if name in STREET_COLOURS]
        spare = (c for c in map(_hue, range(9999)) if all(_apart(c, each) for each in taken))
        colours, shown = np.zeros((256, 3), np.uint8), np.zeros(256, np.uint8)
        for at, name in enumerate(names):
            colours[at] = (known.get(name) or next(spare, _hue(at)))[::-1]
            shown[at] = name in show if show else name != "background"
        return cls(colours, shown, opacity)

    def tinted(self, image: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """A new BGR image. Colouring at the network's size, then enlarging, does the least work."""
        image, size = as_bgr(image), image.shape[:2]
        picture = resize_mask(cv2.applyColorMap(classes, self.colours[:, None]), size)
        cv2.addWeighted(image, 1 - self.opacity, picture, self.opacity, 0, dst=picture)
        if (clear := cv2.LUT(classes, 1 - self.shown)).any():
            cv2.copyTo(image, resize_mask(clear, size), picture)
        return picture

    def following(self, classes: np.ndarray) -> "Paint":
        """A paint that draws class `i` as this one draws class `classes[i]`."""
        return Paint(self.colours[classes], self.shown[classes], self.opacity)


def _hue(at: int) -> Colour:
    """A golden angle apart, at three brightnesses, so that neighbouring classes differ."""
    red, green, blue = colorsys.hsv_to_rgb((0.58 + at * 0.382) % 1, 0.85, (255, 170, 220)[at % 3])
    return int(red), int(green), int(blue)


def _apart(one: Colour, other: Colour) -> bool:
    return sum((a - b) ** 2 for a, b in zip(one, other, strict=True)) >= MIN_DISTANCE**2
