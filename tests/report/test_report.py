"""Accuracy-drop reports, and the demo weights' accuracy."""

import json
import re
import shutil
import sys

import cv2
import pytest

import tokenrt
from tests.support.networks import SIZE, photos, write_images, write_masks
from tokenrt import TokenrtError
from tokenrt.model import Model
from tokenrt.report import make_report
from tokenrt.report.verdict import Judgement


def test_a_labelled_report_counts_gates_and_keeps_text_as_text(tiny, common, cli, tmp_path):
    labels = ["<script>alert(1)<", "=SUM(A1)", "[bold]c", "d", "e", "f"]
    (tmp_path / "labels.txt").write_text("\n".join(labels))
    folders = [
        tiny("ceit", each, labels=tmp_path / "labels.txt").folder for each in ("int8", "fp32")
    ]
    model = tokenrt.load(folders[1])
    images = [*photos(8, (64, 64)), cv2.imread(str(common / "photos" / "0.png"))]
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
    assert (
        "1 more images are left out, since INT8 was calibrated" in said and "ONNX Runtime" in said
    )
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<script" not in page and "<img src=x" not in page and "&lt;img src=x" in page
    assert (report["verdict"], report["max_drop"]) == ("too few images", 1)
    assert said.startswith(report["summary"]) and "8 images are too few" in report["summary"]
    assert sum(each["images"] for each in report["classes"]) == 8
    assert sum(each["images"] * each["scores"][0] for each in report["classes"]) == pytest.approx(
        600
    )
    assert set(re.findall(r'<img src="(\w+)', page)) == {"data"}
    shutil.move(next((tmp_path / "data").iterdir()), tmp_path / "data" / "zebra")
    assert "'zebra'" in cli("report", *folders, "--data=data", fails=True)


def test_unlabelled_images_give_agreement_and_a_budget_gates_it(tiny, common, cli, tmp_path):
    arguments = [
        "report",
        *(tiny("vt", each).folder for each in ("fp32", "int8")),
        "--data",
        write_images(tmp_path / "unseen", 12, (96, 120)),
        "--out=out",
    ]
    assert "MEAN or STD" in cli(*arguments, tiny("vt", "fp16", mean="0.5").folder, fails=True)
    said = cli(*arguments, "--max-drop=20")
    assert said.startswith("Pass: int8 loses") and "no labels" in said
    shutil.rmtree(tmp_path / "out")
    assert "points of agreement" in cli(*arguments, "--max-drop=0", fails=True)
    assert json.loads((tmp_path / "out" / "report.json").read_text())["verdict"] == "fail"
    assert (
        80
        < json.loads((tmp_path / "out" / "report.json").read_text())["rows"][1]["agreement"]
        < 100
    )


@pytest.mark.parametrize(
    ("images", "drop", "interval", "verdict", "words"),
    [
        (
            900,
            0.1,
            (-0.1, 0.3),
            "pass",
            "loses 0.10 points of top-1, within the budget of 0.3, and 900",
        ),
        (900, -0.1, (-0.4, 0.2), "pass", "gains 0.10"),
        (900, 0.1, (-0.2, 0.4), "too few images", "too few to rule out a loss of 0.40"),
        (900, 0.5, (0.4, 0.6), "fail", "over the budget of 0.3, and 900 images are enough"),
        (900, 0.5, (0.2, 0.8), "fail", "too few to be sure"),
        (1, 0.5, (-100, 100), "too few images", "over the budget of 0.3, though 1 image is"),
    ],
)
def test_verdicts(images, drop, interval, verdict, words):
    judged = Judgement("int8", "top-1", images, drop, *interval, 0.3)
    assert judged.verdict == verdict
    assert judged.sentence.startswith(verdict.capitalize()) and words in judged.sentence


def test_one_image_tells_nothing_and_one_bundle_has_no_verdict(tiny, tmp_path):
    folders, data = [tiny("vt", x).folder for x in ("fp32", "fp16")], write_masks(tiny, tmp_path, 1)
    report = make_report(folders, data, tmp_path / "out")
    assert (report.verdict, report.rows[1].drop_interval) == ("too few images", (-100, 100))
    assert make_report(folders[1:] * 2, data, tmp_path / "out").verdict is None


def test_an_edit_that_is_not_built_is_an_error(tiny, common, tmp_path):
    path = shutil.copytree(tiny("vt", "int8").folder, tmp_path / "bundle") / "precision.json"
    path.write_text(path.read_text().replace('"int8"', '"fp16"', 1))
    with pytest.raises(TokenrtError, match=r"precision\.json has been edited.*make engine"):
        make_report([tiny("vt", "fp32").folder, path.parent], common / "photos", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_fp32_runs_once_on_the_same_images(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(
        sys.modules["tokenrt.report.compare"], "_latencies", lambda runners: [0.0] * 2
    )
    data, runs, infer = write_masks(tiny, tmp_path, 40), [], Model.infer

    def counted(model, images):
        runs.extend([model.manifest.precision] * len(images))
        return infer(model, images)

    def report(**options):
        runs.clear()
        folders = [tiny("vt", each, **options).folder for each in ("fp32", "fp16")]
        return make_report(folders, data, tmp_path / "out"), runs.count("fp32"), runs.count("fp16")

    monkeypatch.setattr(Model, "infer", counted)
    first, *counts = report()
    assert counts == [40, 40] and report() == (first, 0, 40)
    for path in (tmp_path / "cache" / "tokenrt" / "references").iterdir():
        path.write_bytes(path.read_bytes()[:-40])
    assert report() == (first, 40, 40)
    cv2.imwrite(str(data / "images" / "39.png"), photos(1, SIZE)[0][::-1])
    assert 0 < report()[1] < 40
    assert report(mean="0.2")[1] == 40
    monkeypatch.setattr("tokenrt.report.running.MOST_KEPT_BYTES", 1)
    assert report()[1] == 40


@pytest.mark.parametrize("spoiled", ["fp32", "fp16"])
def test_logits_that_are_not_finite_never_pass(tiny, tmp_path, monkeypatch, spoiled):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folders, infer = [tiny("ceit", each).folder for each in ("fp32", "fp16")], Model.infer
    data = write_images(tmp_path / "data", 3)
    factor = lambda model: float("nan") if model.manifest.precision == spoiled else 1  # noqa: E731
    monkeypatch.setattr(Model, "infer", lambda model, images: infer(model, images) * factor(model))
    cause = {"fp32": "reference's logits are not finite", "fp16": "loses 100.00 points"}[spoiled]
    with pytest.raises(TokenrtError, match=cause):
        make_report(folders, data, tmp_path / "out", max_drop=50)


def test_labels_that_repeat_are_one_class(tiny, tmp_path):
    (tmp_path / "labels.txt").write_text("a\n" * 4)
    folder = tiny("vt", "fp32", labels=tmp_path / "labels.txt").folder
    data = write_masks(tiny, tmp_path, 2)
    assert any(cv2.imread(str(each)).any() for each in (data / "masks").iterdir())
    for path in (data / "masks").iterdir():
        cv2.imwrite(str(path), 1 - cv2.imread(str(path), 0))
    assert make_report([folder], data, tmp_path / "out").rows[0].score == 100


def test_on_the_cpu_no_bundle_without_kernels_is_left_to_ship(tiny, common, cli, tmp_path):
    tiny("ceit", "fp32")
    options = ["--onnx", common / "ceit.onnx", "--calib", common / "photos", "--target=orin"]
    said = cli("report", *options, "--data", write_images(tmp_path / "unseen", 3, (64, 64)))
    assert said.count("Compiling kernels") == 1 and "| fp16" in said
    assert sorted(x.name for x in (tmp_path / "engines").glob("[!.]*")) == [
        "ceit-fp32",
        "ceit-int8",
    ]
    assert " ..." not in cli("engine", *options, "--backend=cpu")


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
