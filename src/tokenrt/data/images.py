"""Image files, read as a viewer shows them."""

import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageCms, ImageOps

from tokenrt.errors import MAX_IMAGE_PIXELS, TokenrtError
from tokenrt.utils.console import say
from tokenrt.utils.files import digest

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
IMAGE_SUFFIXES |= {".jfif", ".jpe", ".pjpeg", ".avif", ".gif", ".jp2", ".pbm", ".pnm", ".tga"}
# Files that are expected beside images: labels, notes and our own outputs.
SIDECARS = {".txt", ".json", ".jsonl", ".xml", ".csv", ".yaml", ".yml", ".md", ".html", ".cache"}
SIDECARS |= {".db", ".ini", ".xmp", ".aae"}

IS_16_BIT = "has 16 bits"  # our key in `info`: Pillow cuts 16-bit colour to its top 8 bits
BITS_PER_SAMPLE = 258  # TIFF's tag

# Our own limit is lower, and is an error.
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def natural_order(path: Path) -> list[str]:
    """A sort key under which frame2 comes before frame10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(path))]


def is_stray(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not is_stray(path.name)


def list_images(folder: Path) -> list[Path]:
    return only_images(list_files(folder))


def is_still(path: Path) -> bool:
    """A GIF by itself is played as a video."""
    return is_image(path) and path.suffix.lower() != ".gif"


def only_images(paths: list[Path]) -> list[Path]:
    """Keep the images. Warn of unknown files, which may be photos in a format such as HEIC."""
    known = IMAGE_SUFFIXES | SIDECARS
    if others := [each for each in paths if each.suffix.lower() not in known]:
        kinds = ", ".join(sorted({each.suffix.lower() or "no suffix" for each in others})[:8])
        _say_once(
            f"Left out {len(others)} files whose kind is not read ({kinds}), first {others[0]}."
        )
    return list(filter(is_image, paths))


_say_once = cache(say)


def list_files(folder: Path) -> list[Path]:
    """Every file below a folder, through links, in natural order."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_stray(name)]
        found += (Path(parent, name) for name in names if not is_stray(name))
    return sorted(found, key=natural_order)


@contextmanager
def open_upright(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            tiles = getattr(image, "tile", ())
            image.info[IS_16_BIT] = any(";16" in str(tile[3]) for tile in tiles)
            ImageOps.exif_transpose(image, in_place=True)
            yield image
    except Image.DecompressionBombError:
        raise TokenrtError(f"{path} is past the limit of {MAX_IMAGE_PIXELS:,} pixels.") from None
    except (OSError, SyntaxError, ValueError, ImageCms.PyCMSError) as error:
        raise TokenrtError(f"Cannot read the image {path}: {error}") from error


def fingerprint(image: np.ndarray) -> str:
    """A hash of the pixels, which recognises a copy under another name."""
    return digest(image.shape, image.tobytes())[:12]


def read_image(path: Path) -> np.ndarray:
    """(height, width, 3) BGR uint8."""
    with open_upright(path) as image:
        if image.mode[0] in "IF":  # grey with over 8 bits, which convert() would clip
            image = Image.fromarray(_eight_bits(np.asarray(image), _stated_bits(image), path))
        elif image.info.get(IS_16_BIT) and 0 < np.asarray(image)[..., :3].max() < 16:
            raise _too_dark_error(path)
        elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
            srgb = ImageCms.createProfile("sRGB")
            to_srgb = ImageCms.buildTransform(io.BytesIO(profile), srgb, "CMYK", "RGB")
            image = to_srgb.apply(image)
        elif image.has_transparency_data:
            page = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(page, image.convert("RGBA"))
        return cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR)


def _stated_bits(image: Image.Image) -> int:
    stated = getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE, (16,))
    return min(16, int(np.max(stated)))


def _eight_bits(values: np.ndarray, bits: int, path: Path) -> np.ndarray:
    white = 1.0 if values.dtype.kind == "f" else 2**bits - 1
    low, high = values.min(), values.max()
    if not -white / 255 <= low <= high <= white * 256 / 255:
        raise TokenrtError(
            f"{path} holds values from {low:g} to {high:g}, where white is {white:g}. "
            "Save it with 8 bits."
        )
    if white == 65535 and 0 < high < 4096:
        raise _too_dark_error(path)
    return np.asarray(np.rint(values * (255 / white)).clip(0, 255), np.uint8)


def _too_dark_error(path: Path) -> TokenrtError:
    return TokenrtError(
        f"{path} uses at most 12 of its 16 bits, so it is either nearly black or a camera's raw "
        "values. Scale it so that white is 65535, or save it with 8 bits."
    )
