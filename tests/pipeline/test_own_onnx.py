"""What a model wants is read from its exporter, or asked for. It is never guessed."""

import argparse
import json

import numpy as np
import pytest
import torch
from PIL import Image

import tokenrt
from tests.support.networks import photos
from tests.support.tiny_onnx import brightness, echo, save
from tokenrt import TokenrtError
from tokenrt.options import BuildOptions
from tokenrt.pipeline.catalogue import MODELS
from tokenrt.pipeline.imagenet import imagenet_labels
from tokenrt.pipeline.models.network import new_network
from tokenrt.pipeline.models.weights import stored_tensors
from tokenrt.pipeline.request import resolve
from tokenrt.pipeline.stages.graphs import export_graph

ORANGE = np.full((70, 90, 3), (51, 102, 204), np.uint8)
RGB = np.array([0.8, 0.4, 0.2])
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(path, beside=None, **options):
        for name, content in (beside or {}).items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return tokenrt.load(tokenrt.build(None, "fp32", onnx=path, backend="cpu", **options))

    return load


def test_with_nothing_stated_it_asks(engine, tmp_path):
    path = echo(tmp_path / "model.onnx")
    for options in ({}, {"mean": 0.5}, {"std": 0.5}):
        with pytest.raises(TokenrtError, match=r"Nothing in or beside.*MEAN=imagenet"):
            engine(path, **options)
    assert not (tmp_path / "engines").exists()
    logits = engine(path, mean="imagenet").predict(ORANGE).logits
    expected = (RGB - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def processor(kind, **settings):
    return {"preprocessor_config": {"image_processor_type": f"{kind}ImageProcessor", **settings}}


def timm(**settings):
    own = {"mean": [0.1, 0.2, 0.3], "std": [0.5] * 3, "input_size": [3, 64, 64], **settings}
    return {"config": {"architecture": "net", "pretrained_cfg": own}}


BILINEAR, BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
ULTRALYTICS = {"author": "Ultralytics", "task": "classify", "imgsz": "[64, 64]"}
# Metadata, files beside it, what orange becomes, and the size (width, height) before the crop.
EXPORTS = {
    "vit": ({}, processor("ViT", size=64, **HALVES), 2 * RGB - 1, (64, 64), BILINEAR),
    "no processor named": (
        {},
        {"preprocessor_config": {"size": 64}, "config": {"model_type": "vit"}},
        2 * RGB - 1,
        (64, 64),
        BILINEAR,
    ),
    "deit": ({}, processor("DeiT", size=72, crop_size=64), 2 * RGB - 1, (72, 72), BICUBIC),
    "resnet": (
        {},
        processor("ConvNext", size=64, crop_pct=0.8, resample=3, do_normalize=False),
        RGB,
        (120, 80),
        BICUBIC,
    ),
    "mobilevit": (
        {},
        processor("MobileViT", size={"shortest_edge": 72}, crop_size=64, resample=2),
        RGB[::-1],
        (108, 72),
        BILINEAR,
    ),
    "not rescaled": (
        {},
        processor("ViT", size=64, do_rescale=False, do_normalize=False, resample=0),
        255 * RGB,
        (64, 64),
        Image.Resampling.NEAREST,
    ),
    "timm": ({}, timm(crop_pct=0.8), 2 * (RGB - (0.1, 0.2, 0.3)), (120, 80), BICUBIC),
    "timm squash": (
        {},
        timm(crop_pct=1, crop_mode="squash", interpolation="bilinear"),
        2 * (RGB - (0.1, 0.2, 0.3)),
        (64, 64),
        BILINEAR,
    ),
    "ultralytics": (ULTRALYTICS, processor("ViT"), RGB, (96, 64), BILINEAR),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_frames_are_prepared_as_the_exporter_says(engine, tmp_path, name):
    metadata, beside, fed, resized, method = EXPORTS[name]
    model = engine(echo(tmp_path / "onnx" / "model.onnx", **metadata), beside)
    np.testing.assert_allclose(model.predict(ORANGE).logits, fed, rtol=1e-4, atol=1e-4)
    (frame,), (left, top) = photos(1, (150, 225)), (np.array(resized) - 64) // 2
    theirs = np.asarray(Image.fromarray(frame).resize(resized, method), int)
    assert np.abs(model.prepare(frame) - theirs[top : top + 64, left : left + 64]).max() <= 1
    assert model.manifest.format == 3  # an earlier tokenrt would resize its frames wrongly


def test_the_user_outranks_the_exporter_and_is_asked_for_a_resize_that_we_lack(engine, tmp_path):
    path = echo(tmp_path / "model.onnx")
    with pytest.raises(TokenrtError, match=r"crop_mode=border.*Give RESIZE"):
        engine(path, timm(crop_mode="border"))
    model = engine(path, resize="letterbox", mean=0)
    assert model.manifest.format == 2 and not model.prepare(ORANGE)[0].any()
    np.testing.assert_allclose(model.predict(ORANGE[:, :70]).logits, 2 * RGB, atol=1e-4)
    assert engine(path, resize="crop", crop=1).manifest.fit.crop == 1
    with pytest.raises(TokenrtError, match=r"Give RESIZE=stretch"):
        engine(brightness(path), timm())


@pytest.mark.parametrize(
    ("step", "answer", "given"),
    [
        (("Div", 255), "STD=1/255", "1/255"),
        (("Sub", [[[0.485]], [[0.456]], [[0.406]]]), "STD=1", 1),
    ],
)
def test_a_graph_that_normalises_is_not_normalised_twice(engine, tmp_path, step, answer, given):
    path = echo(tmp_path / "m.onnx", 3, [(step[0], ["x", "k"], "n", {})], {"k": step[1]})
    with pytest.raises(TokenrtError, match=rf"twice. Give MEAN=0 {answer}\."):
        engine(path, mean="imagenet")
    expected = RGB if step[0] == "Div" else RGB - np.ravel(step[1])
    logits = engine(path, mean=0, std=given).predict(ORANGE).logits
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_a_thousand_classes_are_imagenets_only_on_evidence(engine, tmp_path):
    def second_label(beside=None, labels=None, **metadata):
        path = echo(tmp_path / "model.onnx", 1000, mean="0", std="1", **metadata)
        return engine(path, beside, labels=labels).manifest.labels[1]

    goldfish, parts = imagenet_labels()[1], {at: f"part {at}" for at in range(1000)}
    assert second_label() == "class 1"
    assert second_label(labels="imagenet") == goldfish
    assert second_label(names=str(parts)) == "part 1"
    assert second_label({"config": {"id2label": dict(reversed(parts.items()))}}) == "part 1"
    assert second_label({"config": {"id2label": {n: f"LABEL_{n}" for n in parts}}}) == "class 1"
    words = {at: label.partition(" ")[2] for at, label in enumerate(imagenet_labels())}
    assert second_label({"config": {"id2label": words}}) == goldfish
    assert second_label(timm(num_classes=1000, tag="augreg_in21k_ft_in1k")) == goldfish
    assert second_label(timm(num_classes=1000, tag="in1k_ft_inat21")) == "class 1"
    with pytest.raises(TokenrtError, match=r"config\.json names 2 classes, and the network has"):
        second_label({"config": {"id2label": {0: "a", 1: "b"}}})


@pytest.mark.parametrize(("data_set", "first"), [("IMNET", "n01440764"), ("INAT", "class 0")])
def test_a_checkpoint_names_its_data_set(tmp_path, data_set, first):
    state = stored_tensors(new_network(MODELS["ceit_t"], [""] * 1000, (32, 32)))
    torch.save({"model": state, "args": argparse.Namespace(data_set=data_set)}, tmp_path / "c.pth")
    source = resolve(BuildOptions("ceit_t", weights=str(tmp_path / "c.pth"))).source
    assert export_graph(source).labels[0].startswith(first)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "1 bright\n0 dark"),
        ("a.txt", "255 bright\n0 dark\n128 void"),
        ("a.txt", "# label:color_rgb:parts:actions\ndark:0,0,0::\nbright:9,9,9::"),
        ("a.csv", '\ufeffsep=;\r\nname;id;notes\r\n"bright";1;x\r\ndark;0;\r\n;;\r\n'),
        ("data.yaml", "names:\n  1: bright\n  0: dark"),
        ("a.json", '["dark", "bright"]'),
    ],
)
def test_labels_has_every_form_of_a_file_of_classes(engine, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    model = engine(brightness(tmp_path / "m.onnx", mean="0.5", std="1"), labels=name)
    assert model.labels == ["dark", "bright"]


@pytest.mark.parametrize("text", ["0 fingers\n1 fingers", "50 cent\n1 euro", "cat,120\ndog,30"])
def test_numbers_that_may_be_part_of_the_names_are_refused(engine, tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(TokenrtError, match="may be part of the names"):
        engine(brightness(tmp_path / "m.onnx", mean="0.5", std="1"), labels="a.txt")


def test_a_stated_channel_order_holds_for_the_users_own_mean(engine, tmp_path):
    path = echo(tmp_path / "m.onnx", **{"Image.BitmapPixelFormat": "Bgr8"})
    model = engine(path, {"config": {"architecture": "unet", "input_size": 64}}, mean=0, std=1)
    np.testing.assert_allclose(model.predict(ORANGE).logits, RGB[::-1], atol=1e-4)


def test_a_multi_label_config_gives_each_class_its_own_probability(engine, tmp_path):
    beside = {"config": {"problem_type": "multi_label_classification"}}
    result = engine(echo(tmp_path / "m.onnx", mean="0", std="1"), beside).predict(ORANGE)
    np.testing.assert_allclose(result.probabilities, 1 / (1 + np.exp(-RGB)), atol=1e-4)


def test_of_two_outputs_the_user_chooses(engine, tmp_path):
    nodes = [("GlobalAveragePool", ["x"], "y", {}), ("Neg", ["y"], "lanes", {})]
    path = save(tmp_path / "m.onnx", nodes, {}, ("y", "lanes"), mean="0", std="1")
    with pytest.raises(TokenrtError, match=r"outputs y, lanes.*ONNX_OUTPUT"):
        engine(path)
    logits = engine(path, onnx_output="lanes").predict(ORANGE).logits
    np.testing.assert_allclose(logits, -RGB, atol=1e-4)


def test_only_the_same_file_replaces_its_bundle(engine, tmp_path):
    for classes in (3, 4):
        first = engine(echo(tmp_path / "a" / "model.onnx", classes, mean="0", std="1"))
    other = echo(tmp_path / "b" / "model.onnx", 5, mean="0", std="1")
    with pytest.raises(TokenrtError, match=r"another model\.onnx.*Give OUT"):
        engine(other)
    assert tokenrt.load("engines/model-fp32").manifest == first.manifest
    assert len(engine(other, out="engines/model-fp32").labels) == 5


def test_one_image_is_no_batch(model):
    for image in (ORANGE, ORANGE[..., 0]):
        with pytest.raises(TokenrtError, match=r"predict\(frame\)"):
            model.predict_batch(image)
    assert len(model.predict_batch(np.stack([ORANGE] * 2))) == 2
