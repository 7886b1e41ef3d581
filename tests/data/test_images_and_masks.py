"""Images, labels, masks and metrics."""

import json
import shutil
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.support.networks import photos, write_images
from tokenrt import TokenrtError
from tokenrt.data import metrics
from tokenrt.data.classes import VOID
from tokenrt.data.folders import DataFolder
from tokenrt.data.images import list_images, read_image
from tokenrt.labels import match_labels

PHOTO = photos(1)[0]
MASK = np.arange(96 * 128).reshape(96, 128) // 40 % 3
COLOURS = np.uint8([[200, 0, 0], [0, 0, 0], [0, 90, 30]])


def open_dataset(folder, task):
    return DataFolder(folder).dataset(task, "")


def test_images_read_as_a_viewer_shows_them(tmp_path):
    image, grey = Image.fromarray(PHOTO[..., ::-1].copy()), PHOTO[..., 0]
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.jpg", exif=exif, quality=98)
    image.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=98)
    image.save(tmp_path / "größe 猫.JPEG", "PNG")
    image.convert("RGBA").save(tmp_path / "opaque.png")
    cv2.imwrite(str(tmp_path / "deep.png"), PHOTO.astype(np.uint16) * 257)
    for name in (".DS_Store", "._turned.jpg", "Thumbs.db"):
        (tmp_path / name).write_bytes(b"stray")
    assert len(list_images(tmp_path)) == 5
    for path in list_images(tmp_path):
        assert np.abs(read_image(path) - PHOTO.astype(int)).mean() < 3, path
    cv2.imwrite(str(tmp_path / "grey16.png"), grey.astype(np.uint16) * 257)
    np.testing.assert_array_equal(read_image(tmp_path / "grey16.png"), np.dstack([grey] * 3))
    Image.new("RGBA", (4, 4), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    assert (read_image(tmp_path / "clear.png") == 255).all()


def test_real_awkward_images(shared):
    paths = {path.stem: path for path in list_images(shared / "data" / "awkward")}
    with pytest.raises(TokenrtError, match="12 of its 16 bits"):
        read_image(paths.pop("grey16_depth"))
    images = {name: read_image(path) for name, path in paths.items()}
    assert len(images) == 13
    for number in (3, 5, 6, 8):
        assert np.abs(images[f"Landscape_{number}"] - images["Landscape_1"].astype(int)).mean() < 5


@pytest.mark.parametrize("side", [10_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
    with pytest.raises(TokenrtError, match="limit of 80,000,000"):
        read_image(tmp_path / "huge.png")


def test_classes_match_by_name_or_synset_and_never_by_order(tmp_path):
    labels = ["n01440764 tench, Tinca tinca", "n02012849 crane", "n03126707 crane", "golf ball"]
    assert match_labels(["Golf_Ball", "n03126707", "tench"], labels, tmp_path) == [3, 2, 0]
    for name, cause in (("crane", "could be"), ("zebra", "not one of")):
        with pytest.raises(TokenrtError, match=cause):
            match_labels([name], labels, tmp_path)
    for name in ("golf ball", "n01440764"):
        write_images(tmp_path / name, 1)
    dataset = open_dataset(tmp_path, "classification").relabelled(labels)
    assert [int(dataset.read(at)[1]) for at in range(2)] == [3, 0]


def masked(folder, mask, classes=None):
    shutil.rmtree(folder, ignore_errors=True)
    write_images(folder / "images", 1)
    (folder / "masks").mkdir()
    (mask if isinstance(mask, Image.Image) else Image.fromarray(mask.astype(np.uint8))).save(
        folder / "masks" / "0.png"
    )
    if classes:
        (folder / "classes.txt").write_bytes(classes)
    dataset = open_dataset(folder, "segmentation")
    return dataset.classes, dataset.read(0)[1].tolist()


def test_every_kind_of_mask_gives_the_same_classes(tmp_path):
    palette = Image.fromarray(MASK.astype(np.uint8))
    palette.putpalette(COLOURS.tobytes())
    for mask, classes in (
        (MASK, b"sky\nroad\ntraffic light\n"),
        (MASK, b"\xef\xbb\xbfsky\r\n\r\n road \r\ntraffic light\r\n\r\n"),
        (MASK * 10, b"20 traffic light\n0 sky\n10 road\n"),
        (np.dstack([MASK] * 3), b"sky\nroad\ntraffic light"),
        (palette, b"sky\nroad\ntraffic light"),
        (palette, b"sky 200 0 0\nroad 0 0 0\ntraffic light 0 90 30"),
        (COLOURS[MASK], b"# label:color_rgb\nsky:200,0,0::\nroad:0,0,0::\ntraffic light:0,90,30::"),
        (COLOURS[MASK], b"200 0 0\tsky\n0 0 0\troad\n0 90 30\ttraffic light"),
    ):
        names, values = masked(tmp_path / "set", mask, classes)
        assert (np.array(names)[values] == np.array(["sky", "road", "traffic light"])[MASK]).all()


def test_void_is_255_or_named_and_class_0_is_a_class(tmp_path):
    folder, with_void = tmp_path / "set", np.where(MASK == 2, VOID, MASK)
    assert masked(folder, with_void) == (["class 0", "class 1"], with_void.tolist())
    assert masked(folder, MASK, b"a\nb\nUnlabelled") == (["a", "b"], with_void.tolist())
    assert masked(folder, (MASK == 1) * 255) == (["class 0", "class 1"], (MASK == 1).tolist())
    assert masked(folder, COLOURS[MASK])[0] == ["#000000", "#005a1e", "#c80000"]


def test_the_class_file_wins_and_a_mask_means_what_it_looks_like(tmp_path):
    folder, bright = tmp_path / "set", np.arange(128)[None].repeat(96, 0) >= 100
    white, nothing = np.uint8(255 * bright), np.zeros((96, 128), np.uint8)
    turned = Image.fromarray(np.uint8(~bright))
    turned.putpalette([255] * 3 + [0] * 3)
    for mask, classes in (
        (white, b"255 bright\n0 dark"),
        (cv2.GaussianBlur(white, (0, 0), 2), b"dark\nbright"),
        (cv2.GaussianBlur(white, (0, 0), 2), b"255 bright\n0 dark"),
        (turned, b"dark\nbright"),
        (np.dstack([nothing, nothing, nothing, white]), b"dark\nbright"),
        (np.dstack([white | 255, nothing, nothing, white]), b"dark 0 0 0\nbright 255 0 0"),
        (np.dstack([nothing, bright, nothing]), b"dark\nbright"),
        (np.dstack([white, nothing, nothing]), b"dark\nbright"),
        (Image.fromarray(bright), b"dark\nbright"),
    ):
        names, values = masked(folder, mask, classes)
        assert ((np.array(names)[values] == "bright") == bright).all(), classes
    with pytest.raises(TokenrtError, match=r"0\.png were smoothed"):
        masked(
            folder,
            cv2.GaussianBlur(np.uint8(np.arange(128) // 43 * 90)[None].repeat(96, 0), (0, 0), 2),
        )


def test_palettes_that_differ_are_read_by_colour_or_refused(tmp_path):
    write_images(tmp_path / "images", 2), (tmp_path / "masks").mkdir()
    for at in range(2):
        mask = Image.fromarray(np.uint8((MASK + at) % 3))
        mask.putpalette(np.roll(COLOURS, at, 0).tobytes())
        mask.save(tmp_path / "masks" / f"{at}.png")
    dataset = open_dataset(tmp_path, "segmentation")
    np.testing.assert_array_equal(dataset.truth(0), dataset.truth(1))
    (tmp_path / "classes.txt").write_text("a\nb\nc")
    with pytest.raises(TokenrtError, match=r"palettes of .*0\.png and .*1\.png differ"):
        open_dataset(tmp_path, "segmentation")


def test_a_bad_mask_is_an_error_that_names_it(tmp_path):
    folder = tmp_path / "set"
    for mask, classes, cause in (
        (MASK, b"a\nb", r"0\.png holds class 2"),
        (MASK[:50], None, r"0\.png is 128x96, but its mask"),
        (COLOURS[MASK], b"a\nb\nc", "name R G B"),
        (MASK, "a\nb\nc".encode("utf-16"), "UTF-8"),
    ):
        with pytest.raises(TokenrtError, match=cause):
            masked(folder, mask, classes)
    shutil.copy(folder / "images" / "0.png", folder / "images" / "1.png")
    with pytest.raises(TokenrtError, match=r"1\.png has no mask"):
        open_dataset(folder, "segmentation")


def test_coco_polygons(tmp_path):
    write_images(tmp_path / "images", 1)
    square = {"image_id": 5, "category_id": 9, "segmentation": [[10, 20, 50, 20, 50, 60, 10, 60]]}
    coco = {
        "images": [{"id": 5, "file_name": "0.png", "height": 96, "width": 128}],
        "categories": [{"id": 9, "name": "box"}, {"id": 2, "name": "ball"}],
        "annotations": [
            square,
            {"image_id": 5, "category_id": 2, "segmentation": {"counts": [0, 96, 96 * 127]}},
        ],
    }
    (tmp_path / "labels.json").write_text(json.dumps(coco))
    dataset, expected = open_dataset(tmp_path, "segmentation"), np.zeros((96, 128))
    expected[20:60, 10:50], expected[:, 0] = 2, 1
    assert dataset.classes == ["background", "ball", "box"]
    np.testing.assert_array_equal(dataset.read(0)[1], expected)


def test_miou_and_paired_intervals():
    truth, predicted = np.uint8([[0, 0, 1, 1, VOID]]), np.uint8([[0, 1, 1, 1, 0]])
    assert metrics.score(metrics.count(predicted, truth, 3)[None]) == pytest.approx(
        50 * (1 / 2 + 2 / 3)
    )
    right = np.ones((2000, 3, 1), int)
    worse = right.copy()
    worse[:40, 0] = 0
    drop, low, high = metrics.paired_drop(right, worse, True)
    assert (drop, low, high) == pytest.approx((2, 1.43, 2.66), abs=0.1)
    assert metrics.paired_drop(right[:30], right[:30], True) == (0, -10, 10)
