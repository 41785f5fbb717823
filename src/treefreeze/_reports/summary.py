"""A table of what trains, for a terminal and for a notebook."""

import collections
import html
import inspect
import io
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from treefreeze._errors import listed, quoted
from treefreeze._reports.rows import Entry, Row, entries_of, fold, headline, percent
from treefreeze._rules.rule import Via
from treefreeze._specs.coerce import SpecLike
from treefreeze._tree import leaves
from treefreeze._tree.outline import Role, remedies
from treefreeze._types import PyTree

_COLUMNS: dict[str, Any] = {
    "name": "left",
    "shape": "left",
    "dtype": "left",
    "elements": "right",
    "bytes": "right",
    "trainable": "right",
    "of total": "right",
    "via": "left",
    "why not all": "left",
}
_PARAGRAPH = textwrap.TextWrapper(
    100, subsequent_indent="  ", break_on_hyphens=False, break_long_words=False
)

_MOST_REPEATS = 3


class Summary:
    """What `summary` returns. It shows as a table, and holds none of the tree's arrays.

    Attributes:
        trainable: How many free numbers train: the size of the `params` that `split` would give.
        frozen: How many parameter elements stay as they are, as a leaf under an adapter does.
            Tied elements count once. State, integers and other non-parameters count in neither.
    """

    def __init__(self, rows: list[Row], remarks: list[str]) -> None:
        self.trainable: int = sum(row.trainable for row in rows)
        self.frozen: int = sum(row.frozen for row in rows)
        quantized = [entry for row in rows for entry in row.entries if entry.code_bytes]
        shown = {"via": any(row.rules for row in rows), "bytes": bool(quantized)}
        self._columns = {k: side for k, side in _COLUMNS.items() if shown.get(k, True)}
        cells = (_cells(row, self.trainable) for row in rows)
        self._rows = [
            ([own[heading] for heading in self._columns], bool(row.trainable))
            for row, own in zip(rows, cells, strict=True)
        ]
        self._notes = [f"Note: {remark}" for remark in remarks]
        self._totals = headline(self.trainable, self.frozen) + (
            f", leaving {self.frozen:,} frozen." if self.frozen else "."
        )
        if quantized:
            codes = sum(entry.code_bytes for entry in quantized)
            plain = sum(entry.size * entry.leaf.dtype.itemsize for entry in quantized)
            self._totals += f"\nThe quantised leaves take {codes:,} bytes in place of {plain:,}."

    def __repr__(self) -> str:
        from rich.console import Console

        # Wide enough that Rich cuts no name short, whatever the terminal.
        stream = io.StringIO()
        console = Console(file=stream, width=100_000, color_system=None, force_jupyter=False)
        console.print(_table(self._columns, self._rows, self._totals))
        lines = [line.rstrip() for line in stream.getvalue().splitlines() if line.strip()]
        return "\n".join([*lines, *map(_PARAGRAPH.fill, self._notes)])

    def __rich__(self) -> Any:
        return _table(self._columns, self._rows, self._totals, self._notes)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Any, style: str = "") -> str:
            pairs = zip(cells, self._columns.values(), strict=True)
            return f'<tr style="{style}">{"".join(_element(tag, *pair) for pair in pairs)}</tr>'

        # Translucent colours suit light and dark themes alike.
        body = "\n".join(
            line("td", cells, "background:rgba(230,120,20,.16)" if trains else "opacity:.7")
            for cells, trains in self._rows
        )
        paragraphs = [_element("p", note, "left") for note in self._notes]
        # The class names stop MathJax from reading "$x$" as a formula.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            '<table style="border-collapse:collapse;font-variant-numeric:tabular-nums">'
            f"<thead>{line('th', self._columns)}</thead><tbody>\n{body}\n</tbody></table>\n"
            f"{_element('p', self._totals, 'left')}{''.join(paragraphs)}</div>"
        )


def summary(
    tree: PyTree,
    *,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    via: Via = (),
    max_rows: int | None = 40,
) -> Summary:
    """A table of what trains in a tree, and why the rest does not.

    Print it, or leave it as a notebook cell's value. The "of total" column is each row's part of
    all that trains, so a leaf that was selected by mistake stands out. Notes below the table flag
    attention masks that would train, arrays that stand at two places, and containers that JAX
    cannot see into.

    Args:
        tree: Any tree. It may be abstract.
        trainable: A spec for what to train, among the parameters: a path pattern, a list of them,
            a predicate on leaves, a boolean mask, or a `Spec` such as `path("w") & index[-8:]`.
        frozen: A spec for what to leave out of that.
        via: A `Rule`, such as `low_rank` or `tied` gives, or a list of them. A column
            then shows each leaf's rules, and with `quantized` another shows its bytes. Starting
            values are not checked, as `split` checks them.
        max_rows: With more leaves than this, repeated layers share a row, and then whole
            subtrees do. `None` shows every leaf.

    Returns:
        The table, a `Summary`. Its `.trainable` counts free numbers, so two low-rank factors in
        place of their matrix, and tied elements once. Its `.frozen` counts what stays as it is.

    Raises:
        SelectionError: A spec does not fit the tree. To select nothing is no error here.

    Examples:
        >>> tree = {"bias": jnp.zeros(4), "steps": 0, "table": jnp.zeros((100, 4))}
        >>> tfz.summary(tree, frozen=tfz.path("table") & tfz.index[:-8])
        name   shape     dtype    elements  trainable  of total  why not all
        -----------------------------------------------------------------------------------
        bias   (4,)      float32         4          4     11.1%
        steps            int             1          -            an integer
        table  (100, 4)  float32       400         32     88.9%  only [92:, :]; rest frozen
        36 of 404 parameter elements train (8.9%), leaving 368 frozen.
    """
    entries = entries_of(tree, trainable, frozen, via)
    return Summary(fold(entries, max_rows), notes(entries))


def _cells(row: Row, total: int) -> dict[str, str]:
    leaf = row.entries[0].leaf
    if row.rows:
        dtypes = {str(entry.leaf.dtype) for entry in row.entries if leaves.is_array(entry.leaf)}
        shape, dtype = "", "mixed" if len(dtypes) > 1 else "".join(dtypes)
    else:
        is_array = leaves.is_array(leaf)
        shape = str(tuple(leaf.shape)) if is_array else ""
        dtype = (
            str(leaf.dtype)
            if is_array
            else "function"
            if inspect.isroutine(inspect.unwrap(leaf))
            else type(leaf).__name__
        )
        if len(row.entries) > 1:
            shape = f"{len(row.entries):,} x {shape}".rstrip()
    arrays = (entry for entry in row.entries if leaves.is_array(entry.leaf))
    nbytes = sum(entry.code_bytes or entry.size * entry.leaf.dtype.itemsize for entry in arrays)
    return {
        "name": row.name,
        "shape": shape,
        "dtype": dtype,
        "elements": f"{row.size:,}" if row.size else "",
        "bytes": f"{nbytes:,}" if nbytes else "",
        "trainable": f"{row.trainable:,}" if row.trainable else "-",
        "of total": percent(row.trainable, total) if row.trainable else "",
        "via": row.rules,
        "why not all": row.reason,
    }


def _element(tag: str, text: str, side: str) -> str:
    style = f"text-align:{side};padding:.15em .6em"
    return f'<{tag} style="{style}">{html.escape(text, quote=False)}</{tag}>'


def notes(entries: list[Entry]) -> list[str]:
    """Remarks on things in a tree that are probably mistakes."""
    return [*_masks(entries), *_repeated_arrays(entries), *_ties(entries), *_hidden(entries)]


def _masks(entries: list[Entry]) -> Iterator[str]:
    masks = [entry for entry in entries if entry.trainable and _looks_like_a_mask(entry)]
    if masks:
        count, total = (sum(entry.trainable for entry in some) for some in (masks, entries))
        yield (
            f"{percent(count, total)} of what trains ({count:,} elements) looks like attention "
            f"masks, not weights: {_names(masks)}. Weight decay wears a mask away, so add any "
            "to `frozen`."
        )


def _looks_like_a_mask(entry: Entry) -> bool:
    """Whether this seems to be a causal mask, which GPT-2's checkpoints keep as a float bias."""
    leaf, shape = entry.leaf, leaves.shape_of(entry.leaf) or ()
    if (
        len(shape) < 2
        or not 1 < shape[-1] == shape[-2]
        or not entry.name.endswith(("bias", "mask"))
    ):
        return False
    if isinstance(leaf, np.ndarray) or (
        isinstance(leaf, jax.Array)
        and not leaves.is_traced(leaf)
        and not leaf.is_deleted()
        and leaf.is_fully_addressable
    ):
        values = np.asarray(leaf)
        return bool(0 < np.count_nonzero(values) == np.count_nonzero(values == 1) < values.size)
    return shape[:-2] == (1, 1)


def _repeated_arrays(entries: list[Entry]) -> Iterator[str]:
    places = collections.defaultdict(list)
    for entry in entries:
        if (entry.trainable or entry.frozen) and isinstance(entry.leaf, jax.Array | np.ndarray):
            places[id(entry.leaf)].append(quoted(entry.name))
    repeats = [names for names in places.values() if len(names) > 1]
    if repeats:
        shown = [listed(names, 3) for names in repeats[:_MOST_REPEATS]]
        more = len(repeats) - len(shown)
        yield (
            f"The same array stands at {'; another at '.join(shown)}"
            + (f"; and {more:,} other arrays are repeated too" if more else "")
            + ". JAX sees separate leaves, which drift apart in training. To tie them, pass "
            "via=tied(...), use equinox.nn.Shared, or keep one and use it twice."
        )


def _ties(entries: list[Entry]) -> Iterator[str]:
    if tied := [entry for entry in entries if entry.is_alias and entry.role is Role.PARAMETER]:
        yield (
            f"A tied variable is counted once, as split, ravel and Trainer train it: "
            f"{_names(tied)}. filter_grad and filter_optimizer see a leaf at each place; give "
            "them the state from nnx.split."
        )


def _hidden(entries: list[Entry]) -> Iterator[str]:
    if opaque := [entry for entry in entries if entry.role is Role.OPAQUE]:
        yield f"The arrays inside {_names(opaque)} cannot train. {remedies([Role.OPAQUE])[0]}"


def _names(entries: list[Entry]) -> str:
    return listed([quoted(entry.name) for entry in entries], 2)


def _table(
    columns: dict[str, Any],
    rows: Sequence[tuple[Sequence[str], bool]],
    totals: str,
    notes: Sequence[str] = (),
) -> Any:
    """A Rich table. `columns` maps headings to alignments. A row is (cells, whether it trains)."""
    from rich import box  # slow to import, and most programs never need it
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    # Only a rule under the heading, and in ASCII, which every log file and console can take.
    ruled = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
    body = Table(box=ruled, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading, side in columns.items():
        body.add_column(heading, justify=side, overflow="fold")
    for cells, stands_out in rows:
        body.add_row(*map(Text, cells), style=None if stands_out else "dim")
    texts = [Text(totals, "bold"), *(Text(note, "yellow") for note in notes)]
    return Group(body, *texts) if rows else Group(*texts)
