"""A contact sheet of a data set's images with their labels, to check how it was read."""

import numpy as np

from tokenrt.data.datasets import Dataset
from tokenrt.data.folders import DataFolder
from tokenrt.data.images import read_image
from tokenrt.data.layouts.tree import evenly
from tokenrt.labels import display_name
from tokenrt.paint import Paint
from tokenrt.preprocess import letterbox
from tokenrt.result import Result
from tokenrt.video.overlay import LegendRow, legend, write_rows

CELL, ACROSS, FOR_EACH_SPLIT = (300, 400), 4, 8


def draw_sheet(data: DataFolder) -> np.ndarray:
    cells = []
    for split in data.splits:
        dataset, photos = data.dataset(data.task, split), data.photos(split)
        for at in evenly(range(len(dataset or photos)), FOR_EACH_SPLIT):
            path = dataset.examples[at].path if dataset else photos[at]
            image, rows = _labelled(dataset, at) if dataset else (read_image(path), [])
            cells.append(letterbox(image, CELL))
            write_rows(cells[-1], [(f"{split} {path.name}".strip(), None), *rows], 0)
        cells += [np.zeros((*CELL, 3), np.uint8)] * (-len(cells) % ACROSS)
    return np.vstack([np.hstack(cells[at : at + ACROSS]) for at in range(0, len(cells), ACROSS)])


def _labelled(dataset: Dataset, at: int) -> tuple[np.ndarray, list[LegendRow]]:
    (image, truth), labels = dataset.read(at), list(map(display_name, dataset.classes))
    if not truth.ndim:
        return image, [(labels[truth], None)]
    paint = Paint.of(labels)
    return paint.tinted(image, truth), legend(Result(labels, truth, truth.shape), paint)
