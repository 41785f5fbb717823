"""Laying a table out with rich, which is slow to import. Import this module only when needed."""

import io
from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

# Only a rule under the heading, and in ASCII, which every log file and console can take.
_RULED = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def table(
    columns: dict[str, Any],
    rows: Sequence[tuple[Sequence[str], bool]],
    totals: str,
    notes: Sequence[str] = (),
) -> Group:
    """`columns` maps headings to sides. Each row has its cells, and whether it stands out."""
    body = Table(box=_RULED, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading, side in columns.items():
        body.add_column(heading, justify=side, overflow="fold")
    for cells, stands_out in rows:
        body.add_row(*map(Text, cells), style=None if stands_out else "dim")
    texts = [Text(totals, "bold"), *(Text(note, "yellow") for note in notes)]
    return Group(body, *texts) if rows else Group(*texts)


def as_lines(group: Group) -> list[str]:
    # Wide enough that rich cuts no name short, whatever the terminal.
    stream = io.StringIO()
    Console(file=stream, width=100_000, color_system=None, force_jupyter=False).print(group)
    return [line.rstrip() for line in stream.getvalue().splitlines() if line.strip()]
