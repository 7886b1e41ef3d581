"""One small set, written as each labelling tool would."""

import json

import cv2
import numpy as np
from PIL import Image
from pycocotools.mask import encode

from tests.support.networks import photos

SIZE = (48, 80)
SPLITS = {"train": range(5), "val": range(5, 8)}
PHOTOS = photos(8, SIZE)
COLOURS = np.uint8([[0, 0, 0], [128, 64, 128], [0, 0, 142]])


def boxes(at):
    """(class, left, top, right, bottom); the car stands on the road."""
    return [(1, 0, 20 + at, 80, 48), (2, 8 + 4 * at, 30, 30 + 4 * at, 44)]


def mask_of(at):
    mask = np.zeros(SIZE, np.uint8)
    for index, left, top, right, bottom in boxes(at):
        mask[top:bottom, left:right] = index
    return mask


def corners(box):
    return np.array(box)[[1, 2, 3, 2, 3, 4, 1, 4]]


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        cv2.imwrite(str(path), content)
    elif isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


def write_pairs(root, image, mask, draw=mask_of, spelled=None):
    for split, numbers in SPLITS.items():
        for at in numbers:
            names = {"split": (spelled or {}).get(split, split), "at": at}
            put(root / image.format(**names), PHOTOS[at])
            if mask:
                put(root / mask.format(**names), draw(at))


def folders(image, mask, **spelled):
    def write(root, names):
        write_pairs(root, image, mask, spelled=spelled)
        put(root / "classes.txt", "\n".join(names))

    return write


def cvat_masks(root, names):
    def draw(at):
        return COLOURS[mask_of(at)][..., ::-1]

    write_pairs(root, "JPEGImages/{at}.png", "SegmentationClass/{at}.png", draw)
    write_pairs(root, "JPEGImages/{at}.png", "SegmentationObject/{at}.png")
    lines = [f"{name}:{r},{g},{b}:wheel:" for name, (r, g, b) in zip(names, COLOURS, strict=True)]
    put(root / "labelmap.txt", "# label:color_rgb:parts:actions\n" + "\n".join(lines[::-1]))
    for split, name in (("train", "Train"), ("val", "Validation")):
        put(root / f"ImageSets/Segmentation/{name}.txt", "\n".join(map(str, SPLITS[split])))


def voc(root, names):
    def draw(at):
        mask = Image.fromarray(np.uint8([0, 19, 7])[mask_of(at)])
        mask.putpalette(np.random.default_rng(0).bytes(768))
        return mask

    root /= "VOCdevkit/VOC2012"
    write_pairs(root, "JPEGImages/{at}.png", "SegmentationClass/{at}.png", draw)
    put(root / "JPEGImages/only-boxes.png", PHOTOS[0])
    for split, numbers in (*SPLITS.items(), ("trainval", range(8))):
        put(root / f"ImageSets/Segmentation/{split}.txt", "\n".join(map(str, numbers)))
    put(root.parent.parent / "class_map.txt", "train = road")


def cityscapes(kind, values):
    def write(root, names):
        image, mask = (
            "leftImg8bit/{split}/ulm/{at}_leftImg8bit.png",
            "gtFine/{split}/ulm/{at}_gtFine_",
        )
        write_pairs(root, image, f"{mask}{kind}.png", lambda at: np.uint8(values)[mask_of(at)])
        write_pairs(root, image, f"{mask}color.png", lambda at: COLOURS[mask_of(at)])
        put(root / "class_map.txt", "sky = background")

    return write


def roboflow(root, names):
    write_pairs(
        root, "{split}/{at}.rf.a.png", "{split}/{at}.rf.a_mask.png", spelled={"val": "valid"}
    )
    for split in ("train", "valid"):
        lines = "".join(f"{at}, {name}\n" for at, name in enumerate(names))
        put(root / split / "_classes.csv", f"Pixel Value, Class\n{lines}")


def yolo(image, settings):
    def draw(at):
        rows = ([box[0] - 1, *corners(box) / np.tile(SIZE[::-1], 4)] for box in boxes(at)[::-1])
        return "\n".join(" ".join(map(str, row)) for row in rows)

    def write(root, names):
        write_pairs(root, f"{image}.png", f"{image.replace('images', 'labels')}.txt", draw)
        put(root / "data.yaml", settings)

    return write


def coco(image, file, shape, parent=False):
    def write(root, names):
        write_pairs(root, image, None)
        categories = [{"id": at, "name": names[at], "supercategory": "mine"} for at in (2, 1)]
        for split, numbers in SPLITS.items():
            notes = [
                {
                    "image_id": at,
                    "category_id": box[0],
                    "area": 9 - box[0],
                    "segmentation": shape(box),
                }
                for at in numbers
                for box in boxes(at)[::-1]
            ]
            content = {
                "categories": [*categories, {"id": 0, "name": "mine"}] if parent else categories,
                "images": [
                    {"id": at, "file_name": f"C:\\x\\{at}.png", "width": 80.0} for at in numbers
                ],
                "annotations": [*notes, {"image_id": 0, "category_id": 1, "segmentation": []}],
            }
            put(root / file.format(split=split), content)

    return write


def compressed(box):
    mask = np.zeros(SIZE, np.uint8, order="F")
    mask[box[2] : box[4], box[1] : box[3]] = 1
    return (runs := encode(mask)) | {"counts": runs["counts"].decode()}


def labelme(root, names):
    def draw(at):
        road, car = (corners(box).reshape(-1, 2).tolist() for box in boxes(at))
        shapes = [
            {"label": names[1], "points": road},
            {"label": names[2], "points": car[::2], "shape_type": "rectangle"},
        ]
        return {"shapes": shapes, "imagePath": f"..\\{at}.png", "imageHeight": 48, "imageWidth": 80}

    write_pairs(root, "{split}/{at}.png", "{split}/{at}.json", draw)


def flat(box):
    return corners(box).tolist()


def polygons(box):
    return [flat(box)]


ULTRALYTICS = "path: /x\ntrain: images/train\nval: images/val\ntest:\nnames:\n  0: road\n  1: car"
ROBOFLOW = "train: ../train/images\nval: ../val/images\ntest: ../test/images\nnames: [road, car]"
WRITERS = {
    "splits above": folders("{split}/images/{at}.png", "{split}/masks/{at}.png", train="Train"),
    "splits below": folders("images/{split}/{at}.png", "masks/{split}/{at}.png"),
    "ade20k": folders("images/{split}/{at}.png", "annotations/{split}/{at}.png", val="validation"),
    "in the names": folders("{split}_images/{at}.png", "{split}_masks/{at}.png"),
    "cvat masks": cvat_masks,
    "voc": voc,
    "cityscapes": cityscapes("labelIds", [23, 7, 26]),
    "cityscapes train ids": cityscapes("labelTrainIds", [10, 0, 13]),
    "roboflow masks": roboflow,
    "yolo": yolo("images/{split}/{at}", ULTRALYTICS),
    "roboflow yolo": yolo("{split}/images/{at}", ROBOFLOW),
    "coco": coco("{split}2017/{at}.png", "annotations/instances_{split}2017.json", compressed),
    "cvat coco": coco("images/{split}/{at}.png", "annotations/instances_{split}.json", polygons),
    "roboflow coco": coco("{split}/{at}.png", "{split}/_annotations.coco.json", flat, parent=True),
    "labelme": labelme,
}
