"""A report's page, in Chromium: on a phone, and on paper."""

import io
import json
import re
import shutil
from contextlib import suppress
from unittest.mock import patch

import cv2
import pytest
from pypdf import PdfReader

import tokenrt
from tests.support.networks import photos, write_masks
from tokenrt import TokenrtError
from tokenrt.report import make_report

LONG = "a_name_that_has_nowhere_to_break_" * 3


@pytest.fixture(scope="module")
def reports(tiny, common, tmp_path_factory):
    """Of a classifier and a segmenter, each with two INT8 bundles in folders of one name."""
    top, made = tmp_path_factory.mktemp("reports"), {}
    for name, classes in (("ceit", 6), ("vt", 4)):
        (labels := top / f"{name}.txt").write_text("\n".join(f"{LONG}{n}" for n in range(classes)))
        fp32, good = (tiny(name, each, labels=labels).folder for each in ("fp32", "int8"))
        # Ranges far too small, and the most sensitive layer in FP32.
        policy = json.loads((good / "precision.json").read_text())
        policy["choices"][max(policy["sensitivity"], key=policy["sensitivity"].get)][
            "precision"
        ] = "fp32"
        for variant in (x for each in policy["ranges"].values() for x in each["variants"].values()):
            variant["amax"] = {method: each / 6 for method, each in variant["amax"].items()}
        (top / "policy.json").write_text(json.dumps(policy))
        options = {"labels": labels, "policy": top / "policy.json", "plugins": "off"}
        options |= {"onnx": common / f"{name}.onnx", "out": top / name / "bad" / "b"}
        with patch(
            "tokenrt.calib.tolerance.Tolerances.of_model", return_value=0.01
        ):  # it would refuse
            bad = tokenrt.build(backend="cpu", **options)
        folders = [fp32, bad, shutil.copytree(good, top / name / "good" / "b")]
        data = write_masks(tiny, top, 14) if name == "vt" else write_classes(fp32, top / "classes")
        with suppress(TokenrtError):
            make_report(folders, data, top / name / "out", max_drop=0.3)
        made[name] = top / name / "out"
    return made


def write_classes(bundle, folder):
    model = tokenrt.load(bundle)
    for at, image in enumerate(photos(14, (96, 120))):
        (place := folder / model.predict(image).label).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(place / f"{LONG}{at}.png"), image)
    return folder


@pytest.fixture
def visit(browser, reports):
    with browser.new_context(viewport={"width": 390, "height": 800}) as phone:

        def open_page(name):
            (page := phone.new_page()).goto((reports[name] / "report.html").as_uri())
            return page, json.loads((reports[name] / "report.json").read_text())

        yield open_page


@pytest.mark.parametrize("name", ["ceit", "vt"])
def test_it_opens_with_the_verdict_and_fits_a_phone(visit, name):
    page, report = visit(name)
    assert page.inner_text("body").startswith(report["summary"])
    assert report["summary"].startswith("Fail: int8 (bad/b) loses")
    assert (report["verdict"], report["max_drop"]) == ("fail", 0.3)
    red, green, _ = map(int, re.findall(r"\d+", style(page, "#verdict", "borderLeftColor")))
    assert red > 3 * green
    rights = page.eval_on_selector_all(
        "body *", "all => all.map(x => x.getBoundingClientRect().right)"
    )
    assert max(rights) <= 390 and page.evaluate("document.documentElement.scrollWidth") == 390
    assert float(style(page, "td", "fontSize")[:-2]) >= 13


def style(page, selector, name):
    return page.eval_on_selector(selector, f"x => getComputedStyle(x).{name}")


def cells(table):
    return [row.split("\t") for row in table.inner_text().replace("\n\t", "\t").splitlines()[1:]]


@pytest.mark.parametrize("name", ["ceit", "vt"])
def test_classes_and_layers_come_worst_first(visit, name):
    page, report = visit(name)
    assert [row["name"] for row in report["rows"]] == ["fp32", "int8 (bad/b)", "int8 (good/b)"]
    drops = [float(row[-1]) for row in cells(page.locator(".classes"))]
    assert drops == sorted(drops, reverse=True) and drops[0] > 0
    assert drops == [
        pytest.approx(x["scores"][0] - x["scores"][1], abs=0.005) for x in report["classes"]
    ]
    bad, good = map(cells, page.locator(".layers").all())
    values = [float(row[1].rstrip("%")) for row in bad]
    assert values == sorted(values, reverse=True) and len(values) > 2
    assert bad[0][2] == "FP32" != good[0][2]


def test_flipped_answers_come_first_and_are_marked(visit):
    page, report = visit("ceit")
    captions = page.locator("figcaption").all_inner_texts()
    flips = round(report["images"] * (1 - report["rows"][1]["agreement"] / 100))
    assert 0 < flips < len(captions) == page.locator("img").count()
    for at, caption in enumerate(captions):
        answers = {line.split(": ")[1].split()[0] for line in caption.splitlines()[-3:]}
        assert caption.startswith("Flipped in int8") == (len(answers) > 1) == (at < flips)
    assert "right to wrong" in captions[0]


def test_each_mask_has_a_caption_and_a_legend(visit):
    page, _ = visit("vt")
    for change in (changes := page.locator(".change").all()):
        *titles, last = change.locator("figcaption").all_inner_texts()
        assert titles == ["Labelled", "fp32", "int8 (bad/b)"] and last.startswith("Red: where")
        swatches = change.locator(".legend i")
        colours = swatches.evaluate_all("all => all.map(x => getComputedStyle(x).backgroundColor)")
        assert len(set(colours)) == len(colours) > 1
    assert len(changes) == 6


@pytest.mark.parametrize("paper", ["A4", "Letter", "A5"])
@pytest.mark.parametrize(
    ("name", "caption"), [("ceit", r"Labelled:"), ("vt", r"Labelled|Red: where")]
)
def test_in_print_each_picture_is_on_the_page_of_its_caption(visit, name, caption, paper):
    page, _ = visit(name)
    sheets = PdfReader(io.BytesIO(page.pdf(format=paper))).pages
    pictures = [sum(op == b"Do" for _, op in x.get_contents().operations) for x in sheets]
    captions = [len(re.findall(caption, x.extract_text())) for x in sheets]
    assert sum(pictures) == page.locator("img").count() and sum(map(bool, pictures)) > 1
    assert pictures == [count * (2 if name == "vt" else 1) for count in captions]
