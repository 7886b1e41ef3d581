"""Files that name classes: a data set's, or a model's LABELS."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenrt.errors import TokenrtError
from tokenrt.labels import plain
from tokenrt.paint import Colour
from tokenrt.utils.files import read_text


@dataclass(frozen=True)
class ListedClass:
    name: str
    number: int | None = None
    colour: Colour | None = None


_GAP = r"[\s,;:]+"
_NUMBER, _NAME = r"(?P<number>\d+)", r"(?P<name>.+?)"
_RGB = r"(?P<r>\d+)[\s,;]+(?P<g>\d+)[\s,;]+(?P<b>\d+)"
# Without a header, the first of these that fits every line is the file's form.
_LINE_FORMS = [
    re.compile(form)
    for form in (
        rf"{_RGB}{_GAP}{_NAME}",
        rf"{_NUMBER}{_GAP}{_NAME}{_GAP}{_RGB}",
        rf"{_NAME}{_GAP}{_RGB}(:.*)?",  # CVAT adds parts and actions
        rf"{_NUMBER}{_GAP}{_NAME}",
        rf"{_NAME} *[,;:\t] *{_NUMBER}",  # not with a space alone: `class 0` is a name
    )
]
_COLUMN_TITLES = {
    "number": r"((class|label|category|pixel|mask) ?)?(id|idx|index|value|number|no\.?)",
    "name": r"(list of )?(((class|label|category) ?)?names?|class(es)?|labels?|categor(y|ies))"
    r"( list)?:?",
    "r": "r|red",
    "g": "g|green",
    "b": "b|blue",
}
# A comment, Excel's line that names the separator, or an empty row. `#8` and `#ff0000` are names.
_NO_CLASS = re.compile(r"#(?![0-9]|[0-9a-fA-F]{6}\b).*|sep=.?|[\s,;]*")
_STRUCTURED = (".json", ".yaml", ".yml")
_NAMES_KEYS = ("names", "id2label", "label_map", "labels", "label_names")


def read_classes(path: Path) -> list[ListedClass]:
    """In the file's order. Either all have a number or none has, and likewise a colour."""
    if path.suffix.lower() in _STRUCTURED:
        classes = listed_in(read_settings(path), path)
    else:
        classes = _parse(class_lines(path), path)
    if not classes:
        raise TokenrtError(f"{path} names no classes. Write one on each line.")
    numbers = [each.number for each in classes if each.number is not None]
    if len(set(numbers)) < len(numbers):
        raise TokenrtError(f"{path} gives two classes the same number.")
    return classes


def read_labels(path: Path) -> list[str]:
    """The names in the order of a network's outputs: by their numbers, or else as listed."""
    classes = sorted(read_classes(path), key=lambda each: each.number or 0)
    names = [each.name for each in classes]
    numbers = [each.number for each in classes if each.number is not None]
    are_values = numbers[:1] == [0] or numbers == list(range(1, len(numbers) + 1))
    if numbers and not (are_values and len(set(names)) > 0.75 * len(names)):
        raise TokenrtError(
            f"The numbers in {path} may be part of the names, as in `30 km/h`. Begin each line "
            "with its class's index from 0, or list names that have no numbers."
        )
    return names


def names_by_number(classes: list[ListedClass]) -> dict[int, str]:
    """Classes with no numbers count from 0."""
    return {
        at if each.number is None else each.number: each.name for at, each in enumerate(classes)
    }


def class_lines(path: Path) -> list[str]:
    text = read_text(path)
    if "\0" in text:
        raise TokenrtError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    lines = (line.strip(" ").rstrip(",; \t") for line in text.splitlines())
    return [line for line in lines if not _NO_CLASS.fullmatch(_unquoted(line))]


def read_settings(path: Path) -> Any:
    """YAML, or JSON. Every value is text, so that a class called `no` stays a word."""
    import json

    import yaml

    try:
        if path.suffix.lower() == ".json":
            return json.loads(read_text(path), parse_int=str)
        return yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise TokenrtError(f"Cannot read {path}: {error}") from error


def listed_in(settings: Any, path: Path) -> list[ListedClass]:
    """A list of names or a map from numbers to names, alone or under one of the usual keys."""
    if isinstance(settings, dict):
        settings = next((settings[key] for key in _NAMES_KEYS if key in settings), settings)
    if isinstance(settings, list):
        settings = dict(enumerate(settings))
    pairs = settings.items() if isinstance(settings, dict) else [(None, None)]
    if not all(str(number).isdecimal() and isinstance(name, str) for number, name in pairs):
        raise TokenrtError(f"{path} has no `names` for its classes: a list, or numbers with names.")
    return [ListedClass(str(name), int(str(number))) for number, name in pairs]


def _parse(lines: list[str], path: Path) -> list[ListedClass]:
    if not lines:
        return []
    separator = next((each for each in "\t,;" if each in lines[0]), None)
    titles = _cells(lines[0], separator)
    columns = [_column_titled(title) for title in titles]
    if not titles[0] and "number" not in columns:  # as pandas writes its index
        columns[0] = "number"
    if _column_titled(_unquoted(lines[0])) == "name":
        if plain(_unquoted(lines[0])) == "label":
            raise TokenrtError(
                f"The first line of {path}, {lines[0]!r}, may be a header or a class. Remove it, "
                "or begin each line with its class's index, from 0."
            )
        return _without_header(lines[1:], path)
    is_header = "name" in columns and not any(title.isdecimal() for title in titles)
    if not is_header or (separator is None and len(list(filter(None, columns))) < 2):
        return _without_header(lines, path)
    if separator is None:  # names may contain spaces, so match the lines by their form
        return _without_header(lines[1:], path)
    return _table(titles, columns, [_cells(line, separator) for line in lines[1:]], path)


def _column_titled(title: str) -> str | None:
    fitting = (key for key, form in _COLUMN_TITLES.items() if re.fullmatch(form, plain(title)))
    return next(fitting, None)


def _cells(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return _unquoted(line).split()
    (cells,) = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in cells]


def _table(
    titles: list[str], columns: list[str | None], rows: list[list[str]], path: Path
) -> list[ListedClass]:
    # In `label,name` or `class,class_name`, the column that holds numbers is the number.
    for at, column in enumerate(columns):
        holds_numbers = all("".join(row[at : at + 1]).isdecimal() for row in rows)
        if column == "name" and columns.count("name") > 1 and holds_numbers:
            columns[at] = "number"
    for column in ("name", "number"):
        found = [repr(title) for title, own in zip(titles, columns, strict=True) if own == column]
        if len(found) > 1:
            raise TokenrtError(f"{path} has two columns of {column}s, {' and '.join(found)}.")
    classes = []
    for row in rows:
        cells = dict(zip(columns, row, strict=False))
        try:
            if len(row) > len(columns):
                raise ValueError
            classes.append(_listed({key: cells[key] for key in columns if key}))
        except (KeyError, ValueError):
            raise TokenrtError(f"{path} has a row that does not fit its header: {row}.") from None
    return classes


def _without_header(lines: list[str], path: Path) -> list[ListedClass]:
    lines = [_unquoted(line) for line in lines]
    matches = [[form.fullmatch(line) for line in lines] for form in _LINE_FORMS]
    for rows in filter(all, matches):
        return [_listed(row.groupdict()) for row in rows if row]
    for rows in matches:
        if sum(map(bool, rows)) > max(1, len(rows) // 2):
            raise TokenrtError(
                f"Most lines of {path} have a number or a colour, and {lines[rows.index(None)]!r} "
                "does not. Remove that line if it is a title, or else number every line from 0."
            )
    return [ListedClass(line) for line in lines]


def _listed(cells: dict[str, str]) -> ListedClass:
    number = int(cells["number"].removesuffix(".0")) if "number" in cells else None
    colour = (int(cells["r"]), int(cells["g"]), int(cells["b"])) if "r" in cells else None
    return ListedClass(cells["name"], number, colour)


def _unquoted(line: str) -> str:
    """Remove the quotes that a spreadsheet puts around whole cells, but not inch marks."""
    quoted_cell = r'(?<![^\s,;:])"((?:[^"]|"")*)"(?![^\s,;:])'
    return re.sub(quoted_cell, lambda cell: cell[1].replace('""', '"'), line).strip()
