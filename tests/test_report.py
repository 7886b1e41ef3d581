"""Accuracy-drop reports, and the demo weights' accuracy."""

import json
import re
import shutil

import cv2
import pytest
from others import photos

import tokenrt
from tokenrt.report import make_report


def test_a_labelled_report_counts_gates_and_keeps_text_as_text(tiny, common, cli, tmp_path):
    labels = ["<script>alert(1)<", "=SUM(A1)", "[bold]c", "d", "e", "f"]
    (tmp_path / "labels.txt").write_text("\n".join(labels))
    folders = [
        tiny("ceit", each, labels=tmp_path / "labels.txt").folder for each in ("int8", "fp32")
    ]
    model = tokenrt.load(folders[1])
    images = [*photos(7, (64, 64)), cv2.imread(str(common / "photos" / "0.png"))]
    for at, image in enumerate(images):
        truth = (model.predict(image).index + (at < 2)) % 6  # two are labelled wrongly
        (tmp_path / "data" / labels[truth]).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(tmp_path / "data" / labels[truth] / f'<img src=x>"{at}.png'), image)
    said = cli("report", *folders, "--data=data", "--out=out")
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    fp32, int8 = report["rows"]
    assert (report["images"], fp32["precision"], fp32["score"], fp32["agreement"]) == (
        8,
        "fp32",
        75,
        100,
    )
    assert int8["drop_interval"][0] < int8["drop"] < int8["drop_interval"][1]
    assert "1 of these images were used in calibration" in said and "ONNX Runtime" in said
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<script" not in page and "<img src=x" not in page and "&lt;img src=x" in page
    assert "<svg" in page and set(re.findall(r'<img src="(\w+)', page)) == {"data"}
    shutil.move(next((tmp_path / "data").iterdir()), tmp_path / "data" / "zebra")
    assert "'zebra'" in cli("report", *folders, "--data=data", fails=True)


def test_unlabelled_images_give_agreement_and_a_budget_gates_it(tiny, common, cli, tmp_path):
    arguments = [
        "report",
        *(tiny("vt", each).folder for each in ("fp32", "int8")),
        "--data",
        common / "photos",
        "--out=out",
    ]
    assert "MEAN or STD" in cli(*arguments, tiny("vt", "fp16", mean="0.5").folder, fails=True)
    assert "no labels" in cli(*arguments, "--max-drop=20")
    shutil.rmtree(tmp_path / "out")
    assert "points of agreement" in cli(*arguments, "--max-drop=0", fails=True)
    assert (
        80
        < json.loads((tmp_path / "out" / "report.json").read_text())["rows"][1]["agreement"]
        < 100
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "data", "least"),
    [("ceit_t", "imagenette", 95), ("vt_r18", "imagenette", 93), ("vt_fpn_r18", "camvid", 62)],
)
def test_the_demo_weights_keep_their_accuracy(build, shared, tmp_path, name, data, least):
    folders = [build(name, each).folder for each in ("fp32", "fp16", "int8")]
    fp32, fp16, int8 = make_report(folders, shared / "data" / data, tmp_path).rows
    assert fp32.score >= least and fp16.drop <= 0.1 and int8.drop <= 0.3 and int8.int8_share >= 85
    assert int8.agreement >= 99 or data == "camvid"


@pytest.mark.parametrize("name", ["ceit_t", "vt_r18"])
def test_the_demo_classifiers_know_a_church(build, shared, name):
    model = tokenrt.load(build(name, "int8").folder)
    paths = sorted((shared / "data" / "imagenette" / "val" / "n03028079").iterdir())[:20]
    assert [model.predict(cv2.imread(str(each))).label for each in paths].count("church") >= 17
