"""A segmenter's random views, made on the training device: whole-size, zoomed and relit."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tokenrt.data.classes import VOID
from tokenrt.data.datasets import Dataset
from tokenrt.pipeline.models.network import normalise
from tokenrt.preprocess import resize, resize_mask
from tokenrt.types import Size
from tokenrt.utils.parallel import cores

MOST_RESIDENT_BYTES = 2**31  # a larger set is read again for each epoch


class Resized(torch.utils.data.Dataset[tuple[np.ndarray, np.ndarray]]):
    def __init__(self, dataset: Dataset, size: Size) -> None:
        self.dataset, self.size = dataset, size

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        image, mask = self.dataset.read(index)
        return resize(image, self.size), resize_mask(mask, self.size)


class DeviceViews:
    def __init__(self, dataset: Dataset, size: Size, device: torch.device, mirror: bool) -> None:
        self._resized, self._device, self._mirror = Resized(dataset, size), device, mirror
        self._resident: list[Tensor] = []
        if 4 * len(dataset) * size[0] * size[1] <= MOST_RESIDENT_BYTES:
            parts = zip(*self._read(range(len(dataset)), 32), strict=True)
            self._resident = [torch.cat(each) for each in parts]

    def batches(self, order: list[int], batch: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        generator = torch.Generator(self._device).manual_seed(seed)
        picks = torch.tensor(order, device=self._device).split(batch)
        held = ([each[pick] for each in self._resident] for pick in picks)
        for images, masks in held if self._resident else self._read(order, batch):
            yield augmented(images, masks, generator, self._mirror)

    def _read(self, order: Sequence[int], batch: int) -> Iterator[list[Tensor]]:
        workers = min(8, cores()) if self._device.type == "cuda" else 0
        loader = torch.utils.data.DataLoader(
            self._resized, batch, sampler=order, num_workers=workers
        )
        return ([each.to(self._device) for each in pair] for pair in loader)


def augmented(
    images: Tensor, masks: Tensor, generator: torch.Generator, mirror: bool
) -> tuple[Tensor, Tensor]:
    """Augment uint8 BGR images and their masks. Pixels from outside the frame become void."""

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        unit = torch.rand(len(images), *shape, generator=generator, device=images.device)
        return low + (high - low) * unit

    span, matrix = 2 ** uniform(-1, 0.5), torch.zeros(len(images), 2, 3, device=images.device)
    turn = torch.where(uniform(0, 1) < 0.5 * mirror, -1, 1)
    matrix[:, 0, 0], matrix[:, 1, 1] = span * turn * 2 ** uniform(-0.15, 0.15), span
    matrix[:, :, 2] = uniform(-1, 1, 2) * (1 - span).abs()[:, None]
    grid = F.affine_grid(matrix, [len(images), 1, *masks.shape[1:]], align_corners=False)
    light = images / 255
    grey = light.mean(-1, keepdim=True)
    light = torch.lerp(grey, light, uniform(0.6, 1.4, 1, 1, 1)).clamp(1e-4, 1)
    light = light**2 ** uniform(-0.5, 0.5, 1, 1, 1) * uniform(0.7, 1.3, 1, 1, 1)
    light = (light * uniform(0.93, 1.07, 1, 1, 3)).clamp(0, 1)
    views = F.grid_sample(normalise(255 * light), grid, align_corners=False)
    below_void = F.grid_sample(VOID - masks[:, None].float(), grid, "nearest", align_corners=False)
    return views.contiguous(memory_format=torch.channels_last), VOID - below_void[:, 0].long()
