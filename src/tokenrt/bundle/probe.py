"""The probe: inputs, their FP32 logits, and how far an engine may stray from them."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from tokenrt.types import Size
from tokenrt.utils.parallel import in_parallel

Tensors = dict[str, np.ndarray]
Run = Callable[[np.ndarray], Tensors]

IMAGE_SLACK = 2.5  # one image's error may be this many times the tolerance of all together


def probe_images(size: Size) -> np.ndarray:
    """Overlapping shapes of many scales and colours, with texture: a photo's statistics."""
    height, width = size
    images = []
    for seed in range(int(np.clip(1_000_000 // (height * width), 2, 16))):
        random = np.random.default_rng(seed)
        tint = random.uniform(70, 180, 3)
        image = np.full((height, width, 3), tint, np.float32)
        for share in np.geomspace(0.5, random.uniform(0.01, 0.08), 10 + 12 * (seed % 8)):
            colour = (tint + random.normal(0, 45) + random.normal(0, 22, 3)).tolist()
            centre = random.uniform(0, (width, height))
            reach = share * max(size) * random.uniform(0.2, 1, 2)
            if random.random() < 0.5:
                box = (centre.tolist(), (2 * reach).tolist(), random.uniform(0, 180))
                cv2.ellipse(image, box, colour, -1)
            else:
                corners = centre + reach * random.uniform(-1, 1, (4, 2))
                cv2.fillPoly(image, [corners.astype(np.int32)], colour)
        for cell in (2, 8, 32):
            grain = random.normal(0, random.uniform(1, 10), (height // cell + 1, width // cell + 1))
            image += cv2.resize(grain.astype(np.float32), (width, height))[..., None]
        images.append(cv2.GaussianBlur(image, (3, 3), 0.7).clip(0, 255).astype(np.uint8))
    return np.stack(images)


def logit_errors(logits: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each image's RMS error, as a share of the spread of the expected logits."""
    squares = np.square(logits.astype(np.float64) - expected).reshape(len(expected), -1)
    return np.asarray(np.sqrt(squares.mean(1)) / max(float(expected.std()), 1e-12))


def logit_noise(logits: np.ndarray, expected: np.ndarray) -> float:
    return float(np.sqrt(np.square(logit_errors(logits, expected)).mean()))


def probe_error(logits: np.ndarray, expected: np.ndarray) -> float:
    """What a tolerance bounds: the noise over all images, or the worst one's less its slack."""
    return max(logit_noise(logits, expected), logit_errors(logits, expected).max() / IMAGE_SLACK)


def logits_of(run: Run, images: np.ndarray) -> np.ndarray:
    return np.concatenate(list(in_parallel(lambda image: run(image[None])["logits"], images)))


@dataclass(frozen=True)
class Probe:
    images: np.ndarray
    logits: np.ndarray
    masks: np.ndarray  # empty for a classifier
    tolerance: float

    def encode(self) -> bytes:
        file = io.BytesIO()
        np.savez(file, **vars(self))
        return file.getvalue()

    @classmethod
    def decode(cls, content: bytes) -> "Probe":
        stored = np.load(io.BytesIO(content))
        return cls(stored["images"], stored["logits"], stored["masks"], float(stored["tolerance"]))

    def batch_of(self, count: int) -> np.ndarray:
        """Its images, repeated or cut to this many."""
        return np.resize(self.images, (count, *self.images.shape[1:]))

    def mismatch(self, run: Run, largest_batch: int) -> str | None:
        """Why an engine fails, at batch 1 or at its largest; None if it passes."""
        for batch in sorted({1, largest_batch}):
            order = np.resize(np.arange(len(self.images)), (-(-len(self.images) // batch), batch))
            outputs = [run(self.images[indices]) for indices in order]
            logits = np.concatenate([each["logits"] for each in outputs])
            expected = self.logits[order.ravel()]
            if not np.isfinite(logits).all():
                return f"its logits are not finite at batch {batch}"
            noise = probe_error(logits, expected)
            if noise > self.tolerance:
                allowed = f"{self.tolerance:.2%} is allowed"
                return f"its logits are {noise:.2%} off at batch {batch}, and {allowed}"
            if self.masks.size:
                masks = np.concatenate([each["mask"] for each in outputs])
                if mismatch := self.mask_mismatch(masks, order.ravel().tolist()):
                    return f"{mismatch} at batch {batch}"
        return None

    def mask_mismatch(self, masks: np.ndarray, images: list[int]) -> str | None:
        wrong = float(np.mean(masks != self.masks[images]))
        is_wrong = wrong > 0.02 + 3 * self.tolerance
        return f"{wrong:.1%} of its mask's pixels differ" if is_wrong else None
