"""Tables for people and JSON for programs."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from aicrun import messages
from aicrun.records import files


def show_json(value: Any) -> None:
    print(json.dumps(files.encode(value), indent=2))


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, wrap: str = "") -> None:
    """Print a table whose cells are text, never markup. Only the column `wrap` may be broken, so keys can be copied."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    cells = [[messages.printable("-" if cell in (None, "") else str(cell)) for cell in row] for row in rows]
    needed = 0
    for at, heading in enumerate(headings):
        table.add_column(heading, no_wrap=heading != wrap, overflow="fold")
        needed += 2 + (20 if heading == wrap else max([len(heading), *(len(row[at]) for row in cells)]))
    for row in cells:
        table.add_row(*map(Text, row))
    Console(width=max(Console().width, needed) if sys.stdout.isatty() else 10_000).print(table)
