"""Rules for reading at places that are known only when the program runs."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from treefreeze._combined import blocks
from treefreeze._combined.composites import Composite, Factored, Patched, Value, levels
from treefreeze._combined.rewriter import Rewriter, Rewritten, apply_packed, rewrites
from treefreeze._jaxpr.atoms import atom_shape
from treefreeze._jaxpr.walk import apply
from treefreeze._regions.arrays import choose
from treefreeze._regions.region import Axis, Block
from treefreeze._types import Operand, Shape

_Mode = lax.GatherScatterMode


@rewrites(Patched, "gather")
def _gather(rewriter: Rewriter, eqn: JaxprEqn, x: Value, indices: Value) -> Rewritten:
    if not isinstance(x, Patched):  # It is the indices that are.
        return None
    numbers, widths = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    shape, indices = atom_shape(eqn.outvars[0]), rewriter.array(indices)
    listing, sources = result_axes(eqn)
    batches = _batches(numbers)

    # Along an axis that each slice spans, or a batch axis, the result is cut as the operand is.
    # Along one where each slice has a single place, that place is renumbered.
    shared = {r: a for r, a in sources.items() if a in batches.values() or widths[a] == x.shape[a]}
    placed = [axis for axis in numbers.start_index_map if widths[axis] == 1]
    part = x.part.widened(set(x.part.cut_axes) - {*shared.values(), *placed})
    if part.is_whole:
        return None
    gives = part.moved(shape, shared)
    old = apply(eqn, [x.base.read(), indices])

    starts = as_signed(blocks.take(part.moved(indices.shape, batches), indices))
    columns, found = list(jnp.unstack(starts, axis=-1)), []
    for i, axis in enumerate(numbers.start_index_map):
        if axis in placed and axis in part.cut_axes:
            hit, columns[i] = _renumbered(columns[i], part, axis, eqn.params["mode"])
            found.append(hit)
    new = apply_packed(
        eqn,
        [x.take(part), jnp.stack(columns, axis=-1)],
        gives,
        slice_sizes=tuple(map(min, widths, part.packed_shape)),
        indices_are_sorted=False,
        unique_indices=False,
    )
    if found:
        hits = lax.broadcast_in_dim(functools.reduce(jnp.logical_and, found), new.shape, listing)
        new = choose(hits, new, blocks.take(gives, old))
    return blocks.put(gives, old, new)


def _renumbered(
    indices: Operand, part: Block, axis: Axis, mode: lax.GatherScatterMode
) -> tuple[Operand, Operand]:
    """Which indices fall in the trained part, and their positions in its packed form."""
    line, last = part.axes[axis], part.shape[axis] - 1
    if mode == _Mode.FILL_OR_DROP:
        return blocks.find(indices, line)
    found, places = blocks.find(jnp.clip(indices, 0, last), line)
    if mode == _Mode.CLIP:
        return found, places
    # JAX clips an index that breaks its promise, but drops its gradient. So it stays out of range.
    return found, jnp.where(indices < 0, -1, jnp.where(indices > last, len(line), places))


def result_axes(eqn: JaxprEqn) -> tuple[list[int], dict[Axis, Axis]]:
    """The axes of a gather's result that list the slices; and the operand's axis behind each."""
    numbers = eqn.params["dimension_numbers"]
    operand, result = (range(len(atom_shape(a))) for a in (eqn.invars[0], eqn.outvars[0]))
    implicit = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    listing = [axis for axis in result if axis not in numbers.offset_dims]
    sources = dict(zip(numbers.offset_dims, (a for a in operand if a not in implicit), strict=True))
    return listing, sources | {listing[own]: axis for own, axis in _batches(numbers).items()}


def _batches(numbers: lax.GatherDimensionNumbers) -> dict[Axis, Axis]:
    """For each batch axis of a gather's indices, that of its operand."""
    return dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )


def as_signed(indices: Operand) -> Operand:
    """Indices in the default integer dtype. One that does not fit stays out of range."""
    indices, dtype = jnp.asarray(indices), jnp.result_type(int)
    if jnp.iinfo(indices.dtype).max > (largest := jnp.iinfo(dtype).max):
        indices = jnp.minimum(indices, largest)
    return indices.astype(dtype)


@rewrites(Factored, "gather")
def _gather_factors(rewriter: Rewriter, eqn: JaxprEqn, x: Factored, indices: Value) -> Rewritten:
    indices = rewriter.array(indices)
    old = apply(eqn, [x.root.read(), indices])

    def onto(array: Operand) -> Operand:
        for level in levels(x):
            array = level.onto(array, [_gather_factor(eqn, f, indices) for f in level.factors])
        return array

    if eqn.params["mode"] == _Mode.CLIP:
        return onto(old)
    inside = is_inside(eqn, indices)
    # Out of range there is the fill value; or, for a broken promise, a value with no gradient.
    if eqn.params["mode"] == _Mode.FILL_OR_DROP:
        return jnp.where(inside, onto(jnp.where(inside, old, 0)), old)
    return jnp.where(inside, new := onto(old), lax.stop_gradient(new))


def is_inside(eqn: JaxprEqn, indices: Operand) -> Operand:
    """Whether each slice of a gather is in range, in a shape that broadcasts to its result."""
    numbers, widths = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    starts, shape = as_signed(indices), atom_shape(eqn.invars[0])
    lasts = np.array([shape[axis] - widths[axis] for axis in numbers.start_index_map])
    inside = ((starts >= 0) & (starts <= lax.expand_dims(lasts, range(starts.ndim - 1)))).all(-1)
    return lax.expand_dims(inside, numbers.offset_dims)


def _gather_factor(eqn: JaxprEqn, factor: Operand, indices: Operand) -> Operand:
    """A factor's slices, with length 1 along the axes of the result where they do not vary."""
    numbers, shape = eqn.params["dimension_numbers"], atom_shape(eqn.invars[0])
    indexed = (*numbers.start_index_map, *numbers.operand_batching_dims)
    sizes = tuple(map(min, eqn.params["slice_sizes"], factor.shape[1:]))
    if all(factor.shape[axis + 1] == 1 for axis in indexed):
        window = lax.slice(factor, [0] * factor.ndim, [len(factor), *sizes])
        implicit = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        window = lax.squeeze(window, [axis + 1 for axis in implicit])
        return lax.expand_dims(window, [axis + 1 for axis in result_axes(eqn)[0]])
    batches = numbers.operand_batching_dims
    lengths = [shape[a] if a in batches else n for a, n in enumerate(factor.shape[1:])]
    options = {"dimension_numbers": numbers, "slice_sizes": sizes, "mode": "clip"}
    if (sharding := eqn.params.get("out_sharding")) is not None:
        spec = (None if a in numbers.offset_dims else name for a, name in enumerate(sharding.spec))
        options["out_sharding"] = sharding.update(spec=jax.P(*spec))
    gather = functools.partial(lax.gather, **options)
    return jax.vmap(gather, (0, None))(jnp.broadcast_to(factor, (len(factor), *lengths)), indices)


@rewrites(Composite, "dynamic_slice")
def _dynamic_slice(rewriter: Rewriter, eqn: JaxprEqn, x: Composite, *starts: Value) -> Rewritten:
    widths, starts = eqn.params["slice_sizes"], tuple(map(rewriter.array, starts))
    root = x.root.then(lambda array: apply(eqn, [array, *starts]))
    value = x.rebuilt(root, functools.partial(_window, widths, starts))
    # One row is a look-up, and is no larger than its factors.
    is_row = isinstance(value, Factored) and sum(width > 1 for width in widths) < 2
    return value.dense() if is_row else value


def _window(widths: Shape, starts: Sequence[Operand], x: Composite, base: Any) -> Value | None:
    sliding = [axis for axis, width in enumerate(widths) if width < x.shape[axis]]
    if set(sliding) & set(x.masked_axes):
        return None
    part = Block.of(widths, x.part.widened(sliding).axes)

    arrays, hits = list(x.arrays), []
    for axis in sliding:
        start = jnp.clip(as_signed(starts[axis]), 0, x.shape[axis] - widths[axis])
        window = functools.partial(lax.dynamic_slice_in_dim, slice_size=widths[axis])
        if isinstance(x, Factored):
            arrays = [
                window(f, start, axis=axis + 1) if f.shape[axis + 1] > 1 else f for f in arrays
            ]
        elif axis in x.part.cut_axes:
            found, places = blocks.find(
                start + lax.iota(start.dtype, widths[axis]), x.part.axes[axis]
            )
            arrays = [jnp.take(arrays[0], places, axis, mode="clip")]
            hits.append(lax.broadcast_in_dim(found, part.packed_shape, [axis]))
        else:
            arrays = [window(arrays[0], start, axis=axis)]
    if hits:
        arrays = [
            choose(
                functools.reduce(jnp.logical_and, hits), arrays[0], blocks.take(part, base.read())
            )
        ]
    return x.changed(base, part, *arrays)
