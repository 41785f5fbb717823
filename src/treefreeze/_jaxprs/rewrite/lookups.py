"""Rules for reading at places that are known only when the program runs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from treefreeze._elements.bits import choose
from treefreeze._jaxprs.rewrite.part import Part, find, is_split
from treefreeze._jaxprs.rewrite.rewriter import Rewriter, apply, apply_packed, rule
from treefreeze._jaxprs.rewrite.values import AdaptedValue, Frozen, PatchedValue
from treefreeze._jaxprs.walk import atom_shape

_Mode = lax.GatherScatterMode


@rule(PatchedValue, "gather")
def _gather(rewriter: Rewriter, eqn: JaxprEqn, x: Any, indices: Any) -> Any:
    if not isinstance(x, PatchedValue):
        return None
    numbers, widths = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    shape, indices = atom_shape(eqn.outvars[0]), rewriter.array(indices)
    listing, sources = _result_axes(eqn)
    batches = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))  # noqa: B905

    # Along an axis that each slice spans, or a batch axis, the result is cut as the operand is.
    # Along one where each slice has a single place, that place is renumbered.
    shared = {r: a for r, a in sources.items() if a in batches.values() or widths[a] == x.shape[a]}
    placed = [axis for axis in numbers.start_index_map if widths[axis] == 1]
    part = x.part.widened(set(x.part.cut_axes) - {*shared.values(), *placed})
    if part.is_whole:
        return None
    gives = part.moved(shape, shared)
    old = apply(eqn, [x.base.read(), indices])
    if not old.size:
        return old

    starts = _signed(part.moved(indices.shape, batches).take(indices))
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
        new = choose(hits, new, gives.take(old))
    return gives.put(old, new)


def _renumbered(indices: Any, part: Part, axis: Any, mode: Any) -> tuple[Any, Any]:
    """Which indices read the part, and where in its packed form."""
    line, last = part.lines[axis], part.shape[axis] - 1
    if mode == _Mode.FILL_OR_DROP:
        return find(indices, line)
    found, places = find(jnp.clip(indices, 0, last), line)
    if mode == _Mode.CLIP:
        return found, places
    # JAX clips an index that breaks its promise, but drops its gradient. So it stays out of range.
    return found, jnp.where(indices < 0, -1, jnp.where(indices > last, len(line), places))


def _result_axes(eqn: JaxprEqn) -> tuple[list[int], dict[Any, Any]]:
    """The axes of a gather's result that list the slices; and the operand's axis behind each."""
    numbers = eqn.params["dimension_numbers"]
    operand, result = (range(len(atom_shape(a))) for a in (eqn.invars[0], eqn.outvars[0]))
    implicit = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    listing = [axis for axis in result if axis not in numbers.offset_dims]
    sources = dict(zip(numbers.offset_dims, (a for a in operand if a not in implicit), strict=True))
    batches = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    return listing, sources | {listing[index_axis]: axis for index_axis, axis in batches}


def _signed(indices: Any) -> Any:
    """Indices as ordinary integers. One that is too large for those stays too large."""
    indices, dtype = jnp.asarray(indices), jnp.result_type(int)
    if jnp.iinfo(indices.dtype).max > (largest := jnp.iinfo(dtype).max):
        indices = jnp.minimum(indices, largest)
    return indices.astype(dtype)


@rule(AdaptedValue, "gather")
def _gather_factors(rewriter: Rewriter, eqn: JaxprEqn, x: Any, indices: Any) -> Any:
    numbers, widths = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    indices = rewriter.array(indices)
    old = apply(eqn, [x.base.read(), indices])
    if not old.size or is_split(jax.typeof(old).sharding):
        return None
    listing, _ = _result_axes(eqn)

    def gather(factor: Any) -> Any:
        """A factor's slices, with length 1 along the result's axes where they do not vary."""
        varying = [axis for axis, length in enumerate(factor.shape[1:]) if length > 1]
        indexed = (*numbers.start_index_map, *numbers.operand_batching_dims)
        if not set(indexed) & set(varying):
            sizes = list(map(min, widths, factor.shape[1:]))
            window = lax.slice(factor, [0] * factor.ndim, [len(factor), *sizes])
            kept = [n for axis, n in enumerate(sizes) if axis not in implicit]
            return lax.expand_dims(window.reshape(len(factor), *kept), [a + 1 for a in listing])
        # An axis that is indexed keeps its length, so that the same indices are out of range.
        lengths = [x.shape[a] if a in indexed else n for a, n in enumerate(factor.shape[1:])]
        sizes = tuple(map(min, widths, lengths))
        fill = {"fill_value": 0} if eqn.params["mode"] == _Mode.FILL_OR_DROP else {}
        spread = jnp.broadcast_to(factor, (len(factor), *lengths))
        return jax.vmap(lambda f: apply(eqn, [f, indices], slice_sizes=sizes, **fill))(spread)

    implicit = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    return x.changed(Frozen.of(old), Part(old.shape), *map(gather, x.arrays)).dense()


@rule((PatchedValue, AdaptedValue), "dynamic_slice")
def _dynamic_slice(rewriter: Rewriter, eqn: JaxprEqn, x: Any, *starts: Any) -> Any:
    widths, starts = eqn.params["slice_sizes"], tuple(map(rewriter.array, starts))
    base = x.base.then(lambda array: apply(eqn, [array, *starts]))
    sliding = [axis for axis, width in enumerate(widths) if width < x.shape[axis]]
    part = Part(widths, x.part.widened(sliding).lines)
    if not part.size:
        return base

    def window(array: Any, axis: int, own_axis: int) -> Any:
        if array.shape[own_axis] == 1:
            return array
        start = jnp.clip(_signed(starts[axis]), 0, x.shape[axis] - widths[axis])
        return lax.dynamic_slice_in_dim(array, start, widths[axis], own_axis)

    arrays, hits = list(x.arrays), []
    for axis in sliding:
        if isinstance(x, AdaptedValue):
            arrays = [window(factor, axis, axis + 1) for factor in arrays]
        elif axis in x.part.cut_axes:
            start = jnp.clip(_signed(starts[axis]), 0, x.shape[axis] - widths[axis])
            found, places = find(start + lax.iota(start.dtype, widths[axis]), x.part.lines[axis])
            arrays = [jnp.take(arrays[0], places, axis, mode="clip")]
            hits.append(lax.broadcast_in_dim(found, part.packed_shape, [axis]))
        else:
            arrays = [window(arrays[0], axis, axis)]
    if hits:
        arrays = [choose(functools.reduce(jnp.logical_and, hits), *arrays, part.take(base.read()))]
    return x.changed(base, part, *arrays)
