"""Each class's colour, from a file or as a data set has it."""

from pathlib import Path

from tokenrt.data.class_files import names_by_number, read_classes
from tokenrt.data.images import list_images, open_upright
from tokenrt.data.layouts.paired import CLASS_FILES
from tokenrt.errors import TokenrtError
from tokenrt.paint import Colour


def read_colours(path: Path) -> dict[str, Colour]:
    """Read a file of classes or, for a data set, its classes.txt or its masks' palette."""
    places = [each / name for each in (path, path.resolve().parent) for name in CLASS_FILES]
    if not (file := next(filter(Path.is_file, places if path.is_dir() else [path]), None)):
        raise TokenrtError(f"COLOURS is {path}: no file, and no data set with a classes.txt.")
    classes = read_classes(file)[::-1]  # so that a name that repeats keeps its first colour
    if coloured := {each.name: each.colour for each in classes if each.colour}:
        return coloured
    folders = [x for form in ("masks", "*/masks", "SegmentationClass") for x in path.glob(form)]
    for mask in (each for folder in folders for each in list_images(folder)[:1]):
        with open_upright(mask) as image:
            palette = image.getpalette() if image.mode == "P" else None
        if palette:
            listed = names_by_number(classes[::-1]).items()
            return {
                name: (palette[3 * at], palette[3 * at + 1], palette[3 * at + 2])
                for at, name in reversed(listed)
                if at < len(palette) // 3
            }
    raise TokenrtError(
        f"{file} gives no colours: every line must be `name R G B`, in whole numbers."
    )
