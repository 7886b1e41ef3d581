"""Frames to network inputs, and masks back."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

import tokenrt
from tests.support.networks import photos
from tokenrt import TokenrtError
from tokenrt.preprocess import USUAL_FITS, preprocess, resize_mask


@pytest.mark.parametrize("shape", [(375, 500), (500, 333), (224, 224), (1080, 1920), (3001, 2003)])
def test_classification_resizes_as_imagenet_does(shape):
    frame = cv2.resize(photos(1, (512, 512))[0], shape[::-1])
    height, width = (int(256 * side / min(shape)) for side in shape)
    whole = np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC))
    top, left = round((height - 224) / 2), round((width - 224) / 2)
    error = np.abs(
        preprocess(frame, USUAL_FITS["crop"], (224, 224))
        - whole[top : top + 224, left : left + 224].astype(int)
    )
    assert error.max() <= 1 if min(shape) < 1024 else error.mean() < 0.3


@pytest.mark.parametrize("shape", [(1080, 1920), (480, 640), (1333, 751)])
def test_masks_line_up_with_the_frames_corners(shape):
    frame = np.zeros(shape, np.uint8)
    high, wide = shape[0] // 8, shape[1] // 8
    frame[np.ix_(np.r_[:high, -high:0], np.r_[:wide, -wide:0])] = 255
    small = (preprocess(frame, USUAL_FITS["stretch"], (352, 480))[..., 0] > 127).astype(np.uint8)
    mask = resize_mask(small, shape)
    assert mask[[0, 0, -1, -1], [0, -1, 0, -1]].all()
    assert (mask != (frame > 0)).mean() < 0.002


def test_resize_keeps_the_whole_frame_when_asked(tiny, cli, common):
    frame = np.zeros((100, 400, 3), np.uint8)
    frame[:, :40] = 255
    edges = {
        how: tokenrt.load(tiny("ceit", "int8", resize=how).folder).prepare(frame)[:, 2, 0]
        for how in (None, "stretch", "letterbox")
    }
    assert not edges[None].any() and edges["stretch"].all()
    assert np.flatnonzero(edges["letterbox"]).tolist() == list(range(14, 34))
    assert preprocess(frame[:1], USUAL_FITS["letterbox"], (48, 80)).shape == (48, 80, 3)
    ranges = {
        str(json.loads(tiny("ceit", "int8", resize=how).read("precision.json"))["ranges"])
        for how in edges
    }
    assert len(ranges) == 3
    flags = ["--plugins=off", "--backend=cpu"]
    assert "RESIZE=crop" in cli("engine", "--onnx", common / "ceit.onnx", *flags)
    with pytest.raises(TokenrtError, match="its RESIZE is stretch"):
        tiny("vt", "fp16", resize="crop")
