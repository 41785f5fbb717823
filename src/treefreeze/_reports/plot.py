"""A picture of what trains."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Integer

from treefreeze._errors import listed
from treefreeze._regions.picks import fingerprint, flat_indices
from treefreeze._regions.region import Block, Region
from treefreeze._reports.rows import Entry, Row, entries_of, fold, headline, index_text
from treefreeze._rules.rule import Via
from treefreeze._specs.coerce import SpecLike
from treefreeze._tree.outline import Role
from treefreeze._types import PyTree, Shape

# Orange and blue differ for colour-blind readers, and these two also differ in lightness.
_TRAINABLE, _FROZEN, _SIZE = "#d95f02", "#bcd4e6", "#777777"
_LEGEND = {
    "trainable": _TRAINABLE,
    "tied to another": "#5e4fa2",
    "frozen": _FROZEN,
    "not a parameter": "#e2e2e2",
}
_THINNEST = 0.015  # of a bar, so that 8 rows in 50,000 still show
# A name is the user's text, even if it has dollar signs.
_LITERAL = {"parse_math": False, "usetex": False}
_MOST_IMAGES, _IMAGES_ACROSS = 9, 3

# Few enough that one cell is several pixels wide, so that a lone selected row still shows.
_CELLS = 48

if TYPE_CHECKING:
    from matplotlib.figure import Figure
else:
    Figure = Any  # Matplotlib is optional, and slow to import


def plot(
    tree: PyTree,
    *,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    via: Via = (),
    max_rows: int | None = 40,
) -> Figure:
    """Draw what `summary` lists: a bar for each row, and an image of each elementwise mask.

    A large array's image is coarse, but a cell with any trainable element is coloured, so a few
    rows of a huge table still show. Needs Matplotlib, from the `plot` extra.

    Args:
        tree: Any tree. It may be abstract.
        trainable: A spec for what to train, among the parameters: a path pattern, a list of them,
            a predicate on leaves, a boolean mask, or a `Spec` such as `path("w") & index[-8:]`.
        frozen: A spec for what to leave out of that.
        via: A `Rule`, such as `low_rank` or `tied` gives, or a list of them. Each bar is
            labelled with its rules, and low-rank factors stand beside their frozen matrix.
        max_rows: With more leaves than this, repeated layers share a bar, and then whole
            subtrees do. `None` draws every leaf.

    Returns:
        A pyplot figure, to show or to save.

    Examples:
        >>> tree = {"bias": jnp.zeros(4), "table": jnp.zeros((100, 4))}
        >>> figure = tfz.plot(tree, frozen=tfz.path("table") & tfz.index[:-8])
        >>> figure.savefig("trainable.png")
    """
    try:
        from matplotlib import pyplot
        from matplotlib.layout_engine import ConstrainedLayoutEngine
    except ImportError as error:
        raise ImportError(
            "plot needs Matplotlib. Install the extra treefreeze[plot], or: pip install matplotlib"
        ) from error
    entries = entries_of(tree, trainable, frozen, via)
    rows, masks = fold(entries, max_rows), _distinct_masks(entries)
    image_rows = math.ceil(min(len(masks), _MOST_IMAGES) / _IMAGES_ACROSS)
    heights = [1.45 + 0.24 * max(len(rows), 1), 2.7 * image_rows]
    width = 7 + 0.075 * max((len(_short(row.name)) for row in rows), default=0)
    width += 0.065 * max((len(_short(row.rules)) for row in rows), default=0)
    figure = pyplot.figure(
        figsize=(width, sum(heights)), layout=ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.06)
    )
    top = figure
    if masks:
        grid = figure.add_gridspec(2, height_ratios=heights)
        top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        _draw_masks(bottom, masks, image_rows)
    totals = headline(sum(row.trainable for row in rows), sum(row.frozen for row in rows))
    top.suptitle(totals, fontsize=11, fontweight="bold", **_LITERAL)
    _draw_bars(top, rows)
    return figure


def _draw_bars(figure: Any, rows: list[Row]) -> None:
    if not rows:
        return
    shares, sizes = figure.subplots(1, 2, width_ratios=(3, 2))
    _draw_shares(shares, rows)
    _draw_sizes(sizes, rows)
    for axes in (shares, sizes):
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.tick_params(labelsize=9)
        axes.tick_params(axis="y", length=0)
        axes.spines[["left", "right", "top"]].set_visible(False)
    if shares.containers:
        figure.legend(loc="outside lower center", ncols=len(_LEGEND), frameon=False, fontsize=9)


def _draw_shares(axes: Any, rows: list[Row]) -> None:
    def others(row: Row) -> int:
        return sum(entry.size for entry in row.entries if entry.role is not Role.PARAMETER)

    counts = np.array([[r.trainable, r.followers, r.frozen, others(r)] for r in rows], float)
    widths = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    widths = np.where(widths > 0, np.maximum(widths, _THINNEST), 0)
    widths /= np.maximum(widths.sum(1, keepdims=True), 1)
    starts = widths.cumsum(1) - widths
    derives = any("derived" in entry.rules for row in rows for entry in row.entries)
    for kind, (label, colour) in enumerate(_LEGEND.items()):
        label = "tied or derived" if derives and label.startswith("tied") else label
        if widths[:, kind].any():
            width, start = widths[:, kind], starts[:, kind]
            axes.barh(range(len(rows)), width, 0.72, start, color=colour, label=label)
    axes.set_xlim(0, 1)
    axes.set_xticks([0, 0.5, 1], ["0%", "50%", "100%"])
    axes.set_xlabel("share of the elements", fontsize=9)
    axes.set_yticks(range(len(rows)), [_short(row.name) for row in rows], **_LITERAL)


def _draw_sizes(axes: Any, rows: list[Row]) -> None:
    sizes = [float(row.size) for row in rows]
    axes.barh(range(len(rows)), sizes, 0.3, color=_SIZE)
    axes.set_xlim(0.5, max(10, 1.5 * max(sizes)))
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xlabel("size (log scale)", fontsize=9)
    axes.yaxis.tick_right()
    axes.set_yticks(range(len(rows)), list(map(_count_text, rows)), **_LITERAL)


def _count_text(row: Row) -> str:
    if not (row.trainable or row.frozen):
        return _short(row.reason, 40)
    # An adapter adds to a leaf's own elements.
    total = max(row.size, row.trainable + row.frozen)
    count = f"{row.trainable:,} of {total:,}" if row.trainable < total else f"all {total:,}"
    return f"{count}, {_short(row.rules)}" if row.rules else count


def _distinct_masks(entries: list[Entry]) -> list[tuple[Region, list[str]]]:
    """Each region, with the names of the leaves that have it."""
    masks: dict[Any, tuple[Region, list[str]]] = {}
    for entry in entries:
        if isinstance(entry.pick, Region):
            masks.setdefault(fingerprint(entry.pick), (entry.pick, []))[1].append(entry.name)
    return list(masks.values())


def _draw_masks(figure: Any, masks: list[tuple[Region, list[str]]], image_rows: int) -> None:
    from matplotlib.colors import LinearSegmentedColormap

    colours = LinearSegmentedColormap.from_list("trainable", [_FROZEN, _TRAINABLE])
    across = min(len(masks), _IMAGES_ACROSS)
    grid = figure.add_gridspec(image_rows, across)
    for cell, (region, names) in enumerate(masks[:_MOST_IMAGES]):
        axes = figure.add_subplot(grid[divmod(cell, across)])
        split, shares = fold_point(region.shape), thumbnail(region)
        height, width = math.prod(region.shape[:split]), math.prod(region.shape[split:])
        axes.imshow(
            # Any trainable element at all takes a cell most of the way to orange.
            np.where(shares > 0, 0.7 + 0.3 * shares, 0),
            cmap=colours,
            vmin=0,
            vmax=1,
            extent=(-0.5, width - 0.5, height - 0.5, -0.5),
            aspect="auto",
            interpolation="nearest",
        )
        axes.set_box_aspect(np.clip(height / width, 0.2, 1))
        name = listed([_short(names[0] or "(root)", 32), *names[1:]], 1)
        where = _short(index_text(region), 36) or f"{region.size:,} elements"
        axes.set_title(f"{name}\n{where}", fontsize=9, **_LITERAL)
        _label(axes.yaxis, region.shape, range(split))
        _label(axes.xaxis, region.shape, range(split, len(region.shape)))
        axes.spines[:].set_visible(False)  # a frame would hide a selected first or last row
    if len(masks) > _MOST_IMAGES:
        figure.supxlabel(f"{len(masks) - _MOST_IMAGES:,} more masks are not shown", fontsize=9)


def _label(side: Any, shape: Shape, axes: range) -> None:
    """Label one side of an image, along which `axes` of the array run."""
    ends = sorted({0, math.prod(shape[axis] for axis in axes) - 1}) if axes else []
    side.set_ticks(ends, [f"{end:,}" for end in ends], fontsize=8)
    if len(axes) == 1:
        side.set_label_text(f"axis {axes[0]}", fontsize=8)
    elif axes:
        lengths = " x ".join(str(shape[axis]) for axis in axes)
        side.set_label_text(f"axes {axes[0]} to {axes[-1]} ({lengths})", fontsize=8)


def _short(text: str, limit: int = 60) -> str:
    return text if len(text) <= limit else f"{text[: limit // 3]}...{text[3 - 2 * limit // 3 :]}"


def fold_point(shape: Shape) -> int:
    """How many leading axes run down the image. The others run across."""
    splits = range(1, len(shape))
    return min(splits, key=lambda k: max(math.prod(shape[:k]), math.prod(shape[k:])), default=0)


def thumbnail(region: Region) -> Float[np.ndarray, "rows columns"]:
    """The selected share of each cell, in a coarse grid over the array."""
    split = fold_point(region.shape)
    down, across = region.shape[:split], region.shape[split:]
    picked = region.on_host()
    if isinstance(picked, Block):
        rows, columns = picked.axes[:split], picked.axes[split:]
        return np.outer(_line(down, rows), _line(across, columns))
    height, width = math.prod(down), math.prod(across)
    row, column = np.divmod(picked.flat.astype(np.int64), width)
    areas = np.outer(np.diff(_edges(height)), np.diff(_edges(width)))
    cells = _cell(row, height) * areas.shape[1] + _cell(column, width)
    return np.bincount(cells, minlength=areas.size).reshape(areas.shape) / areas


def _line(shape: Shape, axes: tuple[np.ndarray | None, ...]) -> Float[np.ndarray, " cells"]:
    """The selected share of each cell along some axes, taken as one."""
    length = math.prod(shape)
    if all(indices is None for indices in axes):
        return np.ones(min(length, _CELLS))
    flat, edges = flat_indices(Block(shape, axes), shape), _edges(length)
    return np.diff(np.searchsorted(flat, edges)) / np.diff(edges)


def _edges(length: int) -> Integer[np.ndarray, " edges"]:
    cells = min(length, _CELLS)
    return np.arange(cells + 1) * length // cells


def _cell(indices: Integer[np.ndarray, " n"], length: int) -> Integer[np.ndarray, " n"]:
    return np.searchsorted(_edges(length), indices, side="right") - 1
