"""A loaded model's frames and results."""

from dataclasses import replace
from types import SimpleNamespace as Namespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tokenrt
from tests.support.networks import SIZE, photos
from tokenrt import TokenrtError
from tokenrt.model import Model
from tokenrt.result import Result


def test_predict_takes_what_opencv_gives(tiny):
    model, frame = tokenrt.load(tiny("ceit", "fp32", batch=2).folder), photos(1)[0]
    first = model.predict(frame)
    kept, grey = first.logits.copy(), frame[..., 0].copy()
    for given_frame, same in (
        (frame[::-1, 10:90], frame[::-1, 10:90].copy()),
        (frame[..., ::-1], frame[..., ::-1].copy()),
        (grey, np.dstack([grey] * 3)),
        (np.dstack([frame, grey]), frame),
    ):
        np.testing.assert_array_equal(model.predict(given_frame).logits, model.predict(same).logits)
    for batched, alone in zip(
        model.predict_batch(photos(3)), map(model.predict, photos(3)), strict=True
    ):
        np.testing.assert_allclose(batched.logits, alone.logits, atol=1e-5)
    np.testing.assert_array_equal(first.logits, kept)
    huge = np.broadcast_to(np.uint8(0), (40_000, 40_000, 3))
    for bad in (frame / 255, frame[None], frame[..., :2], frame[:0], None, "a.jpg", huge):
        with pytest.raises(TokenrtError, match="frame"):
            model.predict(bad)
    for shape in ((1, 1), (1, 5000), (5000, 2)):
        assert np.isfinite(model.predict(np.zeros(shape, np.uint8)).logits).all()


def test_confidence_and_probabilities_are_the_softmax_at_the_frames_size(model):
    (frame,) = photos(1, (96, 160))
    result = model.predict(frame, confidence=True)
    logits = torch.tensor(model.backend.run(model.prepare(frame)[None])["logits"])
    shares = F.interpolate(F.interpolate(logits, SIZE, mode="bilinear").softmax(1), (96, 160))[0]
    np.testing.assert_allclose(result.probabilities, shares, atol=1e-4)
    np.testing.assert_allclose(result.confidence, shares.amax(0), atol=1e-3)
    with pytest.raises(TokenrtError, match="confidence=True"):
        _ = model.predict(frame).confidence


def test_only_what_is_asked_for_is_copied(model):
    asked = []

    def answer(images, names):
        asked.append(names)
        return model.backend.run(images) | {"confidence": np.ones((1, *SIZE), np.float16)}

    spy = Model(model.manifest, Namespace(outputs=["logits", "mask", "confidence"], run=answer))
    for settings in ({}, {"min_confidence": 0.5}, {"confidence": True}):
        spy.predict(photos(1)[0], **settings)
    assert asked == [["mask"], ["mask", "confidence"], ["mask", "confidence", "logits"]]


def test_labels_that_repeat_are_one_class(model, tiny):
    (frame,) = photos(1)
    merged = Model(replace(model.manifest, labels=["a", "a", "b", "b"]), model.backend)
    apart, one = (each.predict(frame, confidence=True) for each in (model, merged))
    assert (apart.mask % 2).any()
    np.testing.assert_array_equal(one.mask, apart.mask // 2 * 2)
    np.testing.assert_allclose(
        one.probabilities[::2], apart.probabilities[::2] + apart.probabilities[1::2], atol=1e-6
    )
    classifier = tokenrt.load(tiny("ceit", "fp16").folder)
    cranes = ["n02012849 crane", "n03126707 crane", "x", "y", "y", "y"]
    result = Model(replace(classifier.manifest, labels=cranes), None).result(
        np.log([3.0, 2, 2, 1, 1, 2]), SIZE
    )
    assert [name for name, _ in result.top()] == ["y", "crane", "crane", "x"]
    assert (result.index, result.confidence) == (3, pytest.approx(4 / 11))


def test_a_multi_label_mask_has_each_classs_own_probability():
    scores = np.array([2.0, 1.0, 0.0], np.float32).reshape(3, 1, 1)
    result = Result(["a", "b", "none"], np.zeros((1, 1), np.uint8), (1, 1), True, scores=scores)
    np.testing.assert_allclose(result.probabilities.ravel(), [0.881, 0.731, 0.119], atol=1e-3)
