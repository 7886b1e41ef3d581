"""Nothing passes that was not shown to be right."""

import json
import shutil
from collections import Counter

import cv2
import numpy as np
import pytest

import tokenrt
from tests.support.networks import write_images, write_masks
from tests.support.tiny_onnx import QUARTER_BRIGHT, brightness, save, wide_threshold
from tokenrt import TokenrtError
from tokenrt.benchmarks.video import write_clip
from tokenrt.bundle import PROBE, open_bundle
from tokenrt.bundle.probe import Probe
from tokenrt.calib.record import read_calibration
from tokenrt.data.confusion import why_wrong
from tokenrt.pipeline.request import ModelSource
from tokenrt.pipeline.stages import calibrate
from tokenrt.report import make_report


@pytest.fixture
def engine(tmp_path):
    def build(onnx, precision=None, out="bundle", **options):
        options = {"plugins": "off", "backend": "cpu", "out": tmp_path / out, **options}
        return tokenrt.build(None, precision, onnx=onnx, **options)

    return build


def write_pairs(root, masks, classes):
    """Photographs of a bright bar, each with the mask that `masks` makes of it."""
    for at in range(14):
        image = np.roll(QUARTER_BRIGHT, 2 * at, 1)
        for kind, each in (("images", image), ("masks", masks(image // 255))):
            (root / kind).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(root / kind / f"{at}.png"), each)
    (root / "classes.txt").write_text(classes)
    return root


def bright_share(bundle):
    return tokenrt.load(bundle).predict(QUARTER_BRIGHT).shares.get(1, 0)


def test_ranges_from_night_frames_are_mended_or_refused(engine, tmp_path, monkeypatch):
    path = wide_threshold(tmp_path / "m.onnx")
    (tmp_path / "night").mkdir()
    for at in range(8):
        cv2.imwrite(str(tmp_path / f"night/{at}.png"), np.roll(QUARTER_BRIGHT, 8 * at, 1) // 3 + at)
    bundle = engine(path, calib=tmp_path / "night")
    assert bright_share(bundle) == pytest.approx(0.23, abs=0.02)
    assert open_bundle(bundle).manifest.int8_share > 0.9
    assert Probe.decode(open_bundle(bundle).read(PROBE)).tolerance < 0.3

    narrow = json.loads((bundle / "precision.json").read_text()) | {"inputs": ""}
    worst = max(narrow["sensitivity"], key=narrow["sensitivity"].get)
    for variant in narrow["ranges"][worst]["variants"].values():
        variant["amax"] = {method: each / 4 for method, each in variant["amax"].items()}
    (policy := tmp_path / "narrow.json").write_text(json.dumps(narrow))
    with pytest.raises(TokenrtError, match="could not tell a broken engine"):
        engine(path, out="by policy", policy=policy)
    monkeypatch.setattr(ModelSource, "stored_ranges", lambda _: read_calibration(policy))
    mended = engine(path, out="by stored ranges")
    assert bright_share(mended) == pytest.approx(0.23, abs=0.02)
    assert read_calibration(mended / "precision.json").choices[worst].precision == "fp16"


def test_a_network_that_ignores_its_input_is_only_for_timing(engine, tmp_path):
    nodes = [("Conv", ["x", "w", "b"], "y", {})]
    constants = {"w": np.full((2, 3, 1, 1), 1e-9), "b": [1, 2]}
    path = save(tmp_path / "m.onnx", nodes, constants, mean="0", std="1")
    with pytest.raises(TokenrtError, match=r"same logits for every image.*WEIGHTS=random"):
        engine(path)
    assert "RANDOM" in repr(tokenrt.load(engine(path, "fp16", weights="random")))


def test_calibration_images_are_left_out(tiny, common, tmp_path):
    folders = [tiny("vt", each).folder for each in ("fp32", "int8")]
    with pytest.raises(TokenrtError, match="was calibrated on the images of"):
        make_report(folders, common / "photos", tmp_path / "out")
    alone = make_report(folders, write_images(tmp_path / "new", 5, (64, 64)), tmp_path / "out")
    for path in (common / "photos").iterdir():
        shutil.copy(path, tmp_path / "new" / f"copy of {path.name}")
    mixed = make_report(folders, tmp_path / "new", tmp_path / "out")
    assert (mixed.images, mixed.summary) == (5, alone.summary)


@pytest.mark.parametrize("name", ["vt", "ceit"])
def test_the_build_and_the_report_measure_one_agreement(tiny, common, tmp_path, name):
    folder = shutil.copytree(tiny(name, "int8").folder, tmp_path / "int8")
    manifest = json.loads((folder / "manifest.json").read_text()) | {"calibration_images": []}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    report = make_report([tiny(name, "fp32").folder, folder], common / "photos", tmp_path / "out")
    assert f"{report.rows[1].agreement:.2f}% on the 12" in " ".join(manifest["notes"])


@pytest.mark.parametrize(
    ("masks", "cause"),
    [(lambda bar: 1 - bar, "LABELS are probably in another order"), (np.transpose, "MEAN, STD")],
)
def test_a_reference_that_is_wrong_gives_no_pass(engine, tmp_path, masks, cause):
    path = brightness(tmp_path / "m.onnx", mean="0.5", std="1", names="['dark', 'bright']")
    folders = [engine(path, each, each) for each in ("fp32", "fp16")]
    right = write_pairs(tmp_path / "right", lambda bar: bar, "dark\nbright")
    assert make_report(folders, right, tmp_path / "out", max_drop=1).verdict == "pass"
    data = write_pairs(tmp_path / "wrong", masks, "dark\nbright")
    report = make_report(folders, data, tmp_path / "out")
    assert report.verdict == report.rows[1].verdict == "wrong reference" and cause in report.summary
    with pytest.raises(TokenrtError, match=cause):
        make_report(folders, data, tmp_path / "out", max_drop=1)


def test_a_reference_that_finds_only_background_is_wrong():
    pairs = Counter({(0, 0): 9000, (2, 1): 1000})
    assert "nothing but the commonest class" in why_wrong(pairs, ["background", "dog", "cat"])
    weak = Counter({(0, 0): 9000, (1, 1): 500, (1, 0): 400, (2, 0): 90, (2, 2): 10})
    assert why_wrong(weak, ["background", "dog", "cat"]) is None


def test_a_policy_keeps_its_fp32_nodes_under_calib_and_not_its_verdict(
    tiny, common, engine, tmp_path
):
    record = json.loads((tiny("vt", "int8").folder / "precision.json").read_text())
    (policy := tmp_path / "p.json").write_text(json.dumps(record | {"wide": ["a"]}))
    for calib in (None, common / "photos"):
        built = engine(common / "vt.onnx", policy=policy, calib=calib)
        kept = read_calibration(built / "precision.json")
        assert (kept.keep_fp32, kept.verdict) == (["a"], "")


def test_agreeing_on_nothing_is_no_pass(engine, tmp_path):
    path = brightness(tmp_path / "m.onnx", mean="1.5", std="1")
    folders = [engine(path, each, each) for each in ("fp32", "fp16")]
    report = make_report(folders, write_images(tmp_path / "data", 12), tmp_path / "out")
    assert report.verdict == "wrong reference" and "for every pixel" in report.summary


def test_too_few_images_do_not_meet_a_budget(tiny, common, engine, tmp_path):
    folders, data = [tiny("vt", x).folder for x in ("fp32", "fp16")], write_masks(tiny, tmp_path, 3)
    with pytest.raises(TokenrtError, match="Too few images"):
        make_report(folders, data, tmp_path / "out", max_drop=50)
    clip = write_clip(tmp_path / "clip.mp4", (48, 80), 60)
    with pytest.raises(TokenrtError, match="2 seconds are too few"):
        make_report(
            [tiny("ceit", x).folder for x in ("fp32", "fp16")], clip, tmp_path / "out", max_drop=50
        )
    model = tokenrt.load(tiny("ceit", "fp32").folder)
    for path in write_images(tmp_path / "loose", 30, (64, 64)).iterdir():
        place = tmp_path / "classes" / model.predict(cv2.imread(str(path))).label
        place.mkdir(parents=True, exist_ok=True)
        shutil.move(path, place)
    with pytest.raises(TokenrtError, match="too few images to confirm MAX_DROP=5"):
        engine(common / "ceit.onnx", calib=common / "photos", data=place.parent, max_drop=5)


def test_a_budget_checks_edits_and_labels_and_its_images_are_not_reported_on(
    tiny, common, engine, tmp_path
):
    data = write_masks(tiny, tmp_path, 60)
    given = {"calib": common / "photos", "data": data}
    path = engine(common / "vt.onnx", max_drop=0.27, **given) / "precision.json"
    report = make_report([tiny("vt", "fp32").folder, path.parent], data, tmp_path / "out")
    assert report.images == 60 - len(read_calibration(path).searched) < 60
    path.write_text(path.read_text().replace('"int8"', '"fp16"', 1))
    notes = open_bundle(engine(common / "vt.onnx", max_drop=30, **given)).manifest.notes
    assert "within MAX_DROP=30" in notes[-1]
    for mask in (data / "masks").iterdir():
        cv2.imwrite(str(mask), 1 - cv2.imread(str(mask), 0))
    with pytest.raises(TokenrtError, match="FP32 itself is wrong"):
        engine(common / "vt.onnx", out="other", max_drop=30, **given)


def test_the_headline_is_about_the_bundle_that_loses_most(tiny, common, engine, tmp_path):
    whole = tiny("vt", "int8").folder
    text = (whole / "precision.json").read_text()
    (tmp_path / "half.json").write_text(text.replace('"int8"', '"fp16"', text.count('"int8"') - 1))
    half, data = (
        engine(common / "vt.onnx", policy=tmp_path / "half.json"),
        write_masks(tiny, tmp_path, 12),
    )
    for pair in ([whole, half], [half, whole]):
        report = make_report(
            [tiny("vt", "fp32").folder, *pair], data, tmp_path / "out", max_drop=50
        )
        assert report.judged == max(report.rows[1:], key=lambda row: row.drop).name
        assert whole.name in report.summary


def test_a_report_with_plugins_on_has_its_fp32_reference(tiny, common, cli, tmp_path):
    tiny("ceit", "fp32")
    options = ["--onnx", common / "ceit.onnx", "--precision=fp16", "--plugins=on", "--target=orin"]
    assert "| fp32" in cli("report", *options, "--data", common / "photos")


def test_both_names_of_the_fp32_list_count_and_a_misspelt_one_is_refused(tiny, tmp_path):
    record = json.loads((tiny("vt", "int8").folder / "precision.json").read_text())
    (path := tmp_path / "p.json").write_text(
        json.dumps(record | {"wide": ["a"], "keep_fp32": ["b"]})
    )
    assert read_calibration(path).keep_fp32 == ["a", "b"]
    path.write_text(json.dumps(record | {"keep_fp_32": ["b"]}))
    with pytest.raises(TokenrtError, match="unknown field `keep_fp_32`"):
        read_calibration(path)


def test_an_edit_outlives_new_wording_and_new_names_of_stages(tiny, common, engine, monkeypatch):
    tiny("vt", "int8")
    path = engine(common / "vt.onnx", calib=common / "photos") / "precision.json"
    path.write_text(path.read_text().replace('"int8"', '"fp16"', 1))
    edited = read_calibration(engine(common / "vt.onnx", calib=common / "photos") / path.name)
    monkeypatch.setattr("tokenrt.pipeline.calibrations.EDITED", "Other words.")
    monkeypatch.setattr(calibrate.calibrate, "__name__", "renamed")
    again = read_calibration(engine(common / "vt.onnx", calib=common / "photos") / path.name)
    assert again.inputs != edited.inputs and again.choices == edited.choices
