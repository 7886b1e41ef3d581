"""Data sets as labelling tools export them."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support.data_sets import PHOTOS, SPLITS, WRITERS, mask_of, put
from tokenrt import TokenrtError
from tokenrt.calib.images import sample_key
from tokenrt.data import folders
from tokenrt.data.classes import VOID
from tokenrt.data.folders import DataFolder
from tokenrt.labels import plain
from tokenrt.pipeline.training.splits import open_splits
from tokenrt.report import make_report

NAMES = ["background", "road", "car"]


def written(layout, root):
    WRITERS[layout](root, NAMES)
    return root


@pytest.fixture(scope="module")
def street_model(tiny, common):
    put(common / "streets.txt", "\n".join([*NAMES, "other"]))
    return tiny("vt", "fp32", labels=common / "streets.txt").folder


@pytest.mark.parametrize("layout", WRITERS)
def test_every_layout_gives_the_same_images_splits_masks_and_score(layout, tmp_path, street_model):
    root = written(layout, tmp_path / "set")
    for dataset, numbers in zip(open_splits(root, "segmentation"), SPLITS.values(), strict=True):
        assert len(dataset) == len(numbers) and "mine" not in dataset.classes
        for place, at in enumerate(numbers):
            image, mask = dataset.read(place)
            np.testing.assert_array_equal(image, PHOTOS[at])
            np.testing.assert_array_equal(
                np.array(dataset.classes)[mask], np.array(NAMES)[mask_of(at)]
            )
    plainest = written("splits above", tmp_path / "plainest")
    assert sample_key(root) == sample_key(plainest)
    if others := [x for x in dataset.classes if plain(x) not in NAMES and layout[:3] in "voc cit"]:
        rules = (root / "class_map.txt").read_text()
        put(root / "class_map.txt", "\n".join([rules, *(f"{name} = void" for name in others)]))
    scores = []
    for data in (root, plainest):
        make_report([street_model], data, tmp_path / "report", "cpu", None)
        report = json.loads((tmp_path / "report" / "report.json").read_text())
        scores.append((report["images"], report["rows"][0]["score"]))
    assert scores[0] == scores[1] and scores[0][0] == 3 and scores[0][1] > 0


def test_class_folders_in_splits_of_any_spelling(tmp_path):
    def read(*paths):
        shutil.rmtree(tmp_path / "set", ignore_errors=True)
        for path in paths:
            put(tmp_path / "set" / path / "0.png", PHOTOS[0])
        data = DataFolder(tmp_path / "set")
        sets = {split: data.dataset("classification", split) for split in data.splits}
        return {
            split: x and [x.classes[x.truth(at)] for at in range(len(x))]
            for split, x in sets.items()
        }

    both = {"train": ["cat", "train"], "test": ["cat"]}
    assert read("Training/cat", "Training/train", "TEST/cat") == both
    assert read("x/train/train/cat", "x/train/train/train", "x/test_set/cat", "extra/dog") == both
    assert read("cat/train", "dog/train", "cat/val") == {"train": ["cat", "dog"], "val": ["cat"]}
    assert read("bus", "train") == {"": ["bus", "train"]}
    assert read("train/cat", "test") == {"train": ["cat"], "test": None}
    assert read("with_mask", "without_mask") == {"": ["with_mask", "without_mask"]}


def test_masks_in_an_unknown_layout_and_boxes_are_errors(tmp_path):
    put(tmp_path / "a" / "photos" / "0.png", PHOTOS[0])
    put(tmp_path / "a" / "ground_truth" / "0.png", mask_of(0))
    with pytest.raises(TokenrtError, match=r"ground_truth/0\.png looks like a mask"):
        DataFolder(tmp_path / "a")
    root = written("yolo", tmp_path / "b")
    for labels in root.rglob("*.txt"):
        labels.write_text("0 .5 .5 .1 .1")
    data = DataFolder(root)
    assert len(data.photos("train")) == 5  # they still serve as CALIB
    with pytest.raises(TokenrtError, match="boxes give no mask"):
        data.dataset("segmentation", "val")


def test_an_image_in_two_splits_is_scored_in_neither(tmp_path):
    root = written("yolo", tmp_path / "set")
    put(root / "data.yaml", "train: images/train\nval: images/train\nnames: [road, car]")
    assert list(DataFolder(root).splits) == ["train"]


def test_classes_are_merged_and_dropped_by_a_map(tmp_path):
    root = written("labelme", tmp_path / "set")
    put(root / "class_map.txt", "Car = road\nbackground = void\n")
    dataset = DataFolder(root).dataset("segmentation", "train")
    assert dataset.classes == ["road"]
    np.testing.assert_array_equal(dataset.truth(0), np.where(mask_of(0), 0, VOID))
    for text, cause in (("cars = road", "none of"), ("car road", "truck = car")):
        put(root / "class_map.txt", text)
        with pytest.raises(TokenrtError, match=cause):
            DataFolder(root)
    for name in ("cat", "dog", "lion"):
        put(tmp_path / "pets" / name / "0.png", PHOTOS[0])
    put(tmp_path / "pets" / "class_map.txt", "cat = void\nlion = big cat")
    pets = DataFolder(tmp_path / "pets").dataset("classification", "")
    assert [pets.classes[pets.truth(at)] for at in range(len(pets))] == ["dog", "big cat"]


def test_the_data_command_describes_a_set_and_draws_it(cli, tmp_path):
    said = cli("data", written("roboflow coco", tmp_path / "set"))
    road = np.mean([mask_of(at) == 1 for at in range(8)])
    assert "COCO; 5 train, 3 val" in said and f"road {road:.1%}" in said
    assert Image.open(tmp_path / "reports" / "set.jpg").size == (1600, 900)
    assert "outside it" in cli("data", "set", "--out=set/train/0.png", fails=True)


def test_a_command_indexes_a_folder_once(tmp_path, monkeypatch, capsys):
    root = written("coco", tmp_path / "set")
    monkeypatch.setenv(folders.ONE_COMMAND, str(folders.os.getpid()))
    sample_key(root), open_splits(root, "segmentation")
    assert capsys.readouterr().err.count("5 train") == 1
