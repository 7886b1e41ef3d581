"""A frame is what a player or a viewer shows, and damage is counted."""

import itertools
import struct
import threading
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import tokenrt
from tokenrt import TokenrtError
from tokenrt.cuda import gpu
from tokenrt.data.images import list_images, read_image
from tokenrt.data.videos import spread_frames
from tokenrt.video import Outputs, feeds, open_source, run, sources

PICTURE = cv2.resize(np.random.default_rng(0).integers(0, 255, (3, 4, 3), np.uint8), (64, 48))


def write(
    path, pictures, ratio=None, sound=0, b_frames=0, codec="libx264", colours=None, **options
):
    with av.open(str(path), "w", options=options) as container:
        settings = {"g": "10", "bf": str(b_frames), "crf": "10"}
        video = container.add_stream(codec, rate=25, options=settings)
        video.height, video.width = pictures[0].shape[:2]
        if ratio:
            video.codec_context.sample_aspect_ratio = Fraction(ratio)
        if colours:
            video.codec_context.colorspace = 1
        audio = container.add_stream("aac", rate=8000, layout="mono") if sound else None
        for picture in pictures:
            frame = av.VideoFrame.from_ndarray(picture, "bgr24")
            container.mux(video.encode(frame.reformat(format="yuv420p", dst_colorspace=colours)))
        container.mux(video.encode(None))
        if audio:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), "f4"), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio.encode(silence), *audio.encode(None)])
    return path


def moving(count):
    return [np.roll(PICTURE, at, 1) for at in range(count)]


def read(path):
    source = open_source(path)
    return [frame.image for frame in source.frames(threading.Event())], source.damage


def near(image, expected):
    return image.shape == expected.shape and np.abs(image - expected.astype(int)).mean() < 5


def spoil(path, packet):
    with av.open(str(path)) as container:
        at, size = [(each.pos, each.size) for each in container.demux(video=0)][packet]
    content = bytearray(path.read_bytes())
    content[at : at + size] = bytes(size)
    path.write_bytes(content)


@pytest.mark.parametrize("b_frames", [0, 2])
@pytest.mark.parametrize("packet", [5, 17, 36, 37, 38, 39])
def test_decoding_goes_on_past_a_damaged_packet(tmp_path, packet, b_frames):
    spoil(write(path := tmp_path / "v.mp4", moving(40), b_frames=b_frames), packet)
    images, damage = read(path)
    assert len(images) == 39 and damage.frames >= 1 and not damage.is_cut
    assert len(list(spread_frames(path))) == 39


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts"])
def test_only_a_cut_file_is_called_cut(tmp_path, suffix):
    whole = write(tmp_path / f"v{suffix}", moving(50), sound=6 * (suffix != ".avi"))
    images, damage = read(whole)
    assert len(images) == 50 and not damage
    if suffix != ".ts":  # which states no length
        content = write(whole, moving(200), movflags="faststart").read_bytes()
        whole.write_bytes(content[: len(content) * 3 // 4])
        images, damage = read(whole)
        assert 50 < len(images) < 200 and damage.is_cut


def test_a_damaged_source_never_replaces_a_whole_result(tiny, tmp_path, capsys):
    model, outputs = tokenrt.load(tiny("vt", "fp16").folder), Outputs(results=tmp_path / "r.jsonl")
    run(model, write(path := tmp_path / "v.mp4", moving(20)), outputs)
    spoil(path, 12)
    summary = run(model, path, outputs)
    assert (summary.frames, summary.damaged) == (19, 1) and "1 damaged" in summary.describe()
    assert "has 1 damaged frame" in capsys.readouterr().err
    assert len((tmp_path / "r.1.jsonl").read_text().splitlines()) == 20


@pytest.mark.parametrize(("swap", "across", "down"), [*itertools.product((0, 1), (1, -1), (1, -1))])
def test_every_display_matrix_is_applied(tmp_path, swap, across, down):
    content = bytearray(write(path := tmp_path / "v.mp4", [PICTURE]).read_bytes())
    # A stored (x, y) is shown at (a x + c y, b x + d y).
    a, b, c, d = (0, down, across, 0) if swap else (across, 0, 0, down)
    at = content.index(b"tkhd") + 44
    content[at : at + 20] = struct.pack(">5i", *(each << 16 for each in (a, b, 0, c, d)))
    path.write_bytes(content)
    assert near(read(path)[0][0], (PICTURE.swapaxes(0, 1) if swap else PICTURE)[::down, ::across])


def test_pixels_are_made_square_and_sizes_may_change(tmp_path):
    assert near(read(write(tmp_path / "v.mp4", [PICTURE], 2))[0][0], cv2.resize(PICTURE, (128, 48)))
    parts = [
        write(tmp_path / "part.h264", [picture] * 5, ratio).read_bytes()
        for picture, ratio in ((PICTURE, None), (PICTURE[:, :32].copy(), None))
    ]
    (tmp_path / "both.h264").write_bytes(b"".join(parts))
    images = read(tmp_path / "both.h264")[0]
    assert [each.shape[1] for each in images] == [64] * 5 + [32] * 5
    assert near(images[-1], PICTURE[:, :32])


def test_hd_colours_are_read_as_they_are_tagged(tmp_path):
    green = np.full((48, 64, 3), (30, 200, 30), np.uint8)
    assert near(read(write(tmp_path / "v.mp4", [green], colours="itu709"))[0][0], green)


@pytest.mark.parametrize("given", [0, 7, 20])
def test_software_goes_on_where_a_jetsons_decoder_stops(tmp_path, monkeypatch, given):
    path, pictures = write(tmp_path / "v.mp4", moving(20)), moving(20)
    hardware = ((each, at / 25) for at, each in enumerate(pictures[:given]))
    monkeypatch.setattr(feeds, "_can_decode_in_hardware", lambda: True)
    monkeypatch.setattr(
        feeds, "open_pipeline", lambda _: feeds._started(feeds.Feed(hardware, list, 25, 0))
    )
    images = read(path)[0]
    assert len(images) == 20 and all(map(near, images, pictures))
    assert sum(a is b for a, b in zip(images, pictures, strict=True)) == given


def test_the_default_camera_is_csi_only_where_there_is_a_sensor(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "CAMERAS", tmp_path)
    monkeypatch.setattr(sources, "_open", lambda text, *_: text)
    (tmp_path / "video0").mkdir()
    for name, expected in (("HD Pro Webcam C920", "0"), ("vi-output, imx219 9-0010", "csi://0")):
        (tmp_path / "video0" / "name").write_text(name)
        assert open_source() == expected


def test_a_pipeline_that_opens_and_gives_nothing_is_an_error(monkeypatch):
    silent = type(
        "Capture", (), {"read": lambda _: (False, None), "get": lambda *_: 0, "release": list}
    )
    monkeypatch.setattr(cv2, "VideoCapture", lambda *_: silent())
    monkeypatch.setattr("tokenrt.video.gstreamer.has_gstreamer", lambda: True)
    with pytest.raises(TokenrtError, match="csi://0: it gives no frame"):
        open_source("csi://0")


def twelve_bit_tiff(values):
    """One strip, with two samples in each three bytes."""
    first, second = values.ravel().astype(int).reshape(-1, 2).T
    data = (
        np.stack([first >> 4, (first << 4 | second >> 8) & 255, second & 255], 1)
        .astype("u1")
        .tobytes()
    )
    tags = {256: values.shape[1], 257: len(values), 258: 12, 262: 1, 273: 8, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return (
        b"II*\0"
        + struct.pack("<I", 8 + len(data))
        + data
        + struct.pack("<H", len(tags))
        + entries
        + bytes(4)
    )


def test_float_and_12_bit_images_are_read_rightly_or_refused(tmp_path):
    grey, path = PICTURE[..., 0], tmp_path / "a.tif"
    Image.fromarray(grey.astype("f4") / 255).save(path)
    assert np.array_equal(read_image(path)[..., 0], grey)
    path.write_bytes(twelve_bit_tiff(np.rint(grey * (4095 / 255))))
    assert np.array_equal(read_image(path)[..., 0], grey)
    for values, name, cause in (
        (grey.astype("f4"), "a.tif", "white is 1"),
        (np.full((4, 4), np.nan, "f4"), "a.tif", "nan"),
        (grey.astype("i4") - 1000, "a.tif", "values from -"),
        (grey.astype("u2") * 16, "a.png", "12 of its 16 bits"),
        (PICTURE.astype("u2") * 16, "a.png", "12 of its 16 bits"),
        (PICTURE.astype("u2") * 16, "a.tif", "12 of its 16 bits"),
        (PICTURE.astype("f4") / 255, "a.tif", "Cannot read"),
    ):
        cv2.imwrite(str(tmp_path / name), values)
        with pytest.raises(TokenrtError, match=cause):
            read_image(tmp_path / name)


def test_no_photo_is_skipped_without_a_word(tmp_path, capsys):
    for name, kind in (("a.jfif", "JPEG"), ("b.avif", "AVIF"), ("c.gif", "GIF")):
        Image.fromarray(PICTURE).save(tmp_path / name, kind)
    for name in ("d.HEIC", "e", "labels.txt"):
        (tmp_path / name).touch()
    assert [read_image(each).shape for each in list_images(tmp_path)] == [PICTURE.shape] * 3
    assert "Left out 2 files whose kind is not read (.heic, no suffix)" in capsys.readouterr().err
