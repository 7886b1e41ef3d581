"""A table of results, as Markdown that also reads well in a terminal."""

import io
from dataclasses import dataclass
from typing import Any

import rich.box
import rich.table
from rich.console import Console

NOT_MEASURED = "not measured"


@dataclass(frozen=True)
class Table:
    title: str
    method: str
    rows: list[dict[str, Any]]

    def markdown(self) -> str:
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        table = rich.table.Table(*columns, box=rich.box.MARKDOWN)
        for row in self.rows:
            table.add_row(*(_text(row.get(name, "")) for name in columns))
        file = io.StringIO()
        Console(file=file, width=10_000, color_system=None, markup=False, emoji=False).print(table)
        return f"## {self.title}\n\n{self.method}\n\n{file.getvalue().strip()}\n"


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"
    return str(value)
