"""How a mask is drawn, and what the loop's callbacks may do."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests.support.networks import SIZE
from tests.support.video import lines
from tokenrt import TokenrtError
from tokenrt.benchmarks.video import FixedAnswer, moving_scene
from tokenrt.data.videos import spread_frames
from tokenrt.model import Model
from tokenrt.paint import Paint
from tokenrt.video import Outputs, Style, open_source, run

LABELS = ["background", "Road", "Car", "Traffic light"]
STRIPES = np.arange(SIZE[1])[None].repeat(SIZE[0], 0) // 20


@pytest.fixture
def striped(model):
    return Model(replace(model.manifest, labels=LABELS), FixedAnswer(STRIPES))


def drawn(model, **style):
    """What each stripe adds to the frame, in RGB."""
    seen = []
    grey = replace(scene := moving_scene(SIZE, 1), frames=lambda stop: (
        replace(each, image=np.full_like(each.image, 100)) for each in scene.frames(stop)
    ))  # fmt: skip
    run(model, grey, Outputs(style=Style(**style)), draw=lambda picture, *_: seen.append(picture))
    return seen[0][-1, 10::20, ::-1].tolist()


def test_unsure_pixels_are_unlabelled_in_masks_overlays_and_results(model, clip, tmp_path):
    frame, seen = next(spread_frames(clip)), []
    sure = model.predict(frame, confidence=True).confidence
    outputs, least = Outputs(None, tmp_path / "r", tmp_path / "m"), float(np.median(sure))
    run(model, clip, outputs, None, 1, draw=lambda *given: seen.extend(given), min_confidence=least)
    mask = np.asarray(Image.open(tmp_path / "m" / "000000.png"))
    np.testing.assert_array_equal(mask == 255, sure < least)
    np.testing.assert_array_equal((seen[0] == frame).all(2), sure < least)
    np.testing.assert_array_equal(seen[2].confidence, sure)
    (line,) = lines(tmp_path / "r")
    assert line["unlabelled"] == pytest.approx(0.5, abs=0.05)
    assert sum(each["share"] for each in line["classes"]) == pytest.approx(
        1 - line["unlabelled"], abs=1e-4
    )


def test_the_background_is_clear_and_show_and_opacity_choose_the_rest(striped):
    grey = [100] * 3
    assert [each == grey for each in drawn(striped)] == [True, False, False, False]
    chosen = drawn(striped, show="car, traffic_light", opacity=1, colours={"CAR": (1, 2, 3)})
    assert chosen[:3] == [grey, grey, [1, 2, 3]] and chosen[3] != grey
    for style, cause in (
        ({"show": "cars"}, "SHOW names 'cars'.*Road"),
        ({"opacity": 50}, "0 to 1"),
        ({"colours": {"bus": (1, 2, 3)}}, "names none"),
        ({"colours": {"car": (1, 2, 300)}}, "0 to 255"),
        ({"colours": "nowhere.txt"}, "no file"),
    ):
        with pytest.raises(TokenrtError, match=cause):
            drawn(striped, **style)


def test_colours_come_from_a_file_or_a_data_sets_palette(striped, tmp_path):
    (tmp_path / "c.txt").write_bytes(
        b'\xef\xbb\xbfname,r,g,b\r\n"Road","9","8","7"\r\n,,,\r\nCar,9,8,7\r\nvoid,0,0,0\r\n\r\n'
    )
    assert drawn(striped, opacity=1, colours=tmp_path / "c.txt")[1:3] == [[9, 8, 7]] * 2
    (tmp_path / "classes.txt").write_text("car\nroad\n")
    with pytest.raises(TokenrtError, match="gives no colours"):
        drawn(striped, colours=tmp_path)
    (tmp_path / "train" / "masks").mkdir(parents=True)
    mask = Image.fromarray(np.eye(2, dtype=np.uint8))
    mask.putpalette([1, 2, 3, 4, 5, 6])
    mask.save(tmp_path / "train" / "masks" / "a.png")
    assert drawn(striped, opacity=1, colours=tmp_path)[1:3] == [[4, 5, 6], [1, 2, 3]]


def test_a_car_stands_out_from_the_road_and_every_street_class_from_the_others():
    labels = [
        "Sky",
        "Building",
        "Pole",
        "Road",
        "Pavement",
        "Tree",
        "SignSymbol",
        "Fence",
        "Car",
        "Pedestrian",
        "Bicyclist",
    ]
    colours = Paint.of(labels).colours[:11].astype(float)
    distances = np.linalg.norm(colours[:, None] - colours, axis=2) + 999 * np.eye(11)
    assert distances[3, 8] > 250 and distances.min() > 60


def test_own_drawing_is_recorded_and_no_rate_is(striped, clip, tmp_path):
    def draw(picture, frame, result):
        picture[-20:, -20:] = 255

    for name in "ab":  # a rate would differ between the two
        run(striped, clip, Outputs(tmp_path / name), limit=4, draw=draw)
    assert len({(tmp_path / name / "000003.jpg").read_bytes() for name in "ab"}) == 1
    assert np.asarray(Image.open(tmp_path / "a" / "000003.jpg"))[-10:, -10:].min() > 240


def test_a_classifier_runs_from_the_command_and_refuses_a_masks_options(cli, tiny, clip):
    command = ("video", tiny("ceit", "fp16").folder, f"--source={clip}", "--results=-")
    assert cli(*command).count('"top"') == 25
    for option in ("--show=car", "--min-confidence=0.5"):
        assert "a segmenter's" in cli(*command, option, fails=True)


def test_numpys_false_stops_the_loop_and_a_zero_does_not(striped, clip):
    assert run(striped, clip, on_result=lambda _, result: (result.mask == 9).any()).frames == 1
    assert run(striped, clip, on_result=lambda *_: 0).frames == 25


def test_a_source_is_iterable_and_a_context_manager(clip):
    with open_source(f"door={clip}") as source:
        frames = iter(source)
        assert [(f.source, f.index) for f in (next(frames), next(frames))] == [
            ("door", 0),
            ("door", 1),
        ]
    assert not list(frames)
