"""A data set's content says what is labelled, and with which names."""

import json
import time

import numpy as np
import pytest

from tests.support.data_sets import PHOTOS, WRITERS, mask_of, put
from tokenrt import TokenrtError
from tokenrt.data.folders import DataFolder

NAMES = ["background", "road", "car"]
VOID = 255


def written(layout, root):
    WRITERS[layout](root, NAMES)
    return root


def labelled_splits(root):
    data = DataFolder(root)
    return {split: bool(data.dataset("segmentation", split)) for split in data.splits}


def names_in(root, split=""):
    dataset = DataFolder(root).dataset("segmentation", split)
    return np.array([*dataset.classes, *["void"] * 256])[dataset.truth(0)]


def edit_json(path, change):
    change(content := json.loads(path.read_text()))
    put(path, content)


def blank_masks(pattern):
    return lambda root: [put(each, 0 * mask_of(0)) for each in root.glob(pattern)]


ERASERS = [
    ("yolo", lambda root: [each.unlink() for each in root.glob("labels/val/*")]),
    ("yolo", lambda root: [each.write_text("") for each in root.glob("labels/val/*")]),
    ("coco", lambda root: edit_json(*root.glob("*/*val*"), lambda x: x["annotations"].clear())),
    ("labelme", lambda root: [each.unlink() for each in root.glob("val/*.json")]),
    ("labelme", lambda r: [edit_json(x, lambda y: y["shapes"].clear()) for x in r.glob("v*/*.j*")]),
    ("splits below", blank_masks("masks/val/*")),
    ("cityscapes", blank_masks("gtFine/val/*/*Ids.png")),
]


@pytest.mark.parametrize(("layout", "erase"), ERASERS)
def test_a_split_in_which_nothing_is_drawn_has_no_labels(tmp_path, layout, erase):
    erase(written(layout, tmp_path))
    assert labelled_splits(tmp_path) == {"train": True, "val": False}


def test_blank_masks_are_no_labels_even_with_no_other_split(tmp_path):
    one_pair(tmp_path / "test", 0 * mask_of(0), "classes.txt", "\n".join(NAMES))
    assert labelled_splits(tmp_path) == {"test": False}


def test_a_cityscapes_test_split_with_real_labels_has_them(tmp_path):
    for folder in list(written("cityscapes", tmp_path).glob("*/val")):
        folder.rename(folder.with_name("test"))
    assert labelled_splits(tmp_path) == {"train": True, "test": True}


def one_pair(root, mask, name, classes):
    put(root / "images" / "0.png", PHOTOS[0])
    put(root / "masks" / "0.png", mask)
    (root / name).write_text(classes)
    return root


@pytest.mark.parametrize(
    "text",
    [
        "id,name\n0,background\n2,car\n1,road",
        "sep=,\nPixel Value, Class\n0, background\n1, road\n2, car",
        "Pixel Value,Class,Notes\n0,background,\n1,road,wet\n2,car,",
        "#classes\nbackground\nroad\ncar",
        "Class name\nbackground\nroad\ncar",
        "Classes:\nbackground\nroad\ncar",
        "name,color\nbackground,#000000\nroad,#aa0000\ncar,#0000aa",
        "id,,name\n0.0,,background\n1.0,,road\n2.0,,car",
        "name;class_id\ncar;2\nroad;1\nbackground;0",
        ",name\n0,background\n1,road\n2,car",
        "index name\n0 background\n1 road\n2 car",
        "background,0\ncar,2\nroad,1",
        "id,name,r,g,b\n0,background,5,5,5\n1,road,9,9,9\n2,car,7,7,7",
    ],
)
def test_a_header_is_no_class(tmp_path, text):
    names = names_in(one_pair(tmp_path, mask_of(0), "classes.txt", text))
    np.testing.assert_array_equal(names, np.array(NAMES)[mask_of(0)])


@pytest.mark.parametrize(
    ("text", "shift", "cause"),
    [
        ("My classes\n0,sky\n1,road\n2,car", 0, "'My classes' does not"),
        ("label\nsky\nroad\ncar", 0, "a header or a class"),
        ("sky\nroad\ncar\nbus", 1, "may count from 0 or from 1"),
    ],
)
def test_a_file_of_classes_that_could_mean_two_things_is_refused(tmp_path, text, shift, cause):
    with pytest.raises(TokenrtError, match=cause):
        names_in(one_pair(tmp_path, mask_of(0) + shift, "classes.txt", text))


def test_ade20k_counts_from_one(tmp_path):
    table = (
        "Idx\tRatio\tTrain\tVal\tName\n1\t0.7\t4\t4\troad\n2\t0.2\t4\t4\tcar, auto\n3\t0\t0\t0\tx"
    )
    names = names_in(one_pair(tmp_path, mask_of(0), "objectInfo150.txt", table))
    np.testing.assert_array_equal(names, np.array(["void", "road", "car, auto"])[mask_of(0)])


def test_a_cityscapes_layout_may_have_its_own_classes(tmp_path):
    (written("cityscapes", tmp_path) / "class_map.txt").unlink()
    put(tmp_path / "label_colors.txt", "\n".join(f"{at} 9 9 fruit {at}" for at in range(30)))
    assert set(names_in(tmp_path, "val").ravel()) == {"fruit 7", "fruit 23", "fruit 26"}


def test_names_match_whatever_their_case(tmp_path):
    put(written("labelme", tmp_path / "a") / "class_map.txt", "CAR = Road")
    assert DataFolder(tmp_path / "a").dataset("segmentation", "val").classes == NAMES[:2]
    for folder in ("train/Cat", "train/dog", "val/cat"):
        put(tmp_path / "b" / folder / "0.png", PHOTOS[0])
    assert DataFolder(tmp_path / "b").dataset("classification", "val").classes == ["Cat", "dog"]


@pytest.fixture
def coco(tmp_path):
    return written("cvat coco", tmp_path) / "annotations" / "instances_val.json"


def test_a_repeated_coco_id_is_refused(coco, tmp_path):
    edit_json(coco, lambda content: content["images"][1].update(id=5))
    with pytest.raises(TokenrtError, match=r"the id 5 to both .*5\.png and .*6\.png"):
        DataFolder(tmp_path)


def test_a_file_that_coco_lists_twice_is_one_image(coco, tmp_path):
    edit_json(coco, lambda x: x["images"].insert(0, x["images"][0] | {"id": 99}))
    assert len(DataFolder(tmp_path).photos("val")) == 3
    np.testing.assert_array_equal(names_in(tmp_path, "val"), np.array(NAMES)[mask_of(5)])


def test_an_object_with_only_a_box_is_not_background(coco, tmp_path):
    box = {"image_id": 5, "category_id": 2, "bbox": [4, 2, 10, 6]}
    edit_json(coco, lambda content: content["annotations"].append(box))
    assert np.argwhere(names_in(tmp_path, "val") == "void")[[0, -1]].tolist() == [[2, 4], [7, 13]]


def test_file_names_that_repeat_take_no_longer(tmp_path):
    def seconds(root, name):
        names = [f"clip{at}/{name(at)}.jpg" for at in range(1500)]
        for each in names:
            put(root / each, "")
        images = [{"id": at, "file_name": each} for at, each in enumerate(names)]
        put(root / "a.json", {"images": images, "annotations": [], "categories": []})
        start = time.process_time()
        assert len(DataFolder(root).photos("")) == 1500
        return time.process_time() - start

    # The fault is quadratic, a hundred times slower here, so this is no benchmark.
    assert seconds(tmp_path / "a", lambda _: 0) < 10 * seconds(tmp_path / "b", str) + 0.5


def test_keypoints_are_no_masks(tmp_path):
    root = written("yolo", tmp_path / "yolo")
    put(root / "data.yaml", (root / "data.yaml").read_text() + "\nkpt_shape: [2, 2]")
    with pytest.raises(TokenrtError, match="keypoints, which give no mask"):
        names_in(root, "val")
    root, nose = written("labelme", tmp_path / "me"), {"shape_type": "point", "points": [[9, 9]]}
    edit_json(root / "val" / "5.json", lambda x: x["shapes"].append(nose | {"label": "nose"}))
    np.testing.assert_array_equal(names_in(root, "val"), np.array(NAMES)[mask_of(5)])
    for path in root.rglob("*.json"):
        edit_json(path, lambda content: content["shapes"].pop(0))
    with pytest.raises(TokenrtError, match="only boxes or keypoints"):
        names_in(root, "val")


def test_masks_are_no_photographs_whatever_their_folder_is_called(tmp_path):
    for at in range(3):
        put(tmp_path / "training" / "image_2" / f"{at}.png", PHOTOS[at])
        put(tmp_path / "training" / "semantic" / f"{at}.png", mask_of(at))
    with pytest.raises(TokenrtError, match=r"semantic/0\.png looks like a mask"):
        DataFolder(tmp_path)
