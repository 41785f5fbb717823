"""Rules for reading and writing at places that are known only when the program runs.

The gradient of a look-up is a write into zeros: a `scatter-add`, or a `dynamic_update_slice`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec

from treefreeze._jaxprs.parts.part import Axis, Line, Part, is_split
from treefreeze._jaxprs.parts.plan import Step, packed_step, rebind, rule, same_operation, whole
from treefreeze._jaxprs.walk import atom_shape


@rule("scatter", "scatter-add", "scatter-sub")
def _scatter(eqn: JaxprEqn, part: Part) -> Step | None:
    numbers = eqn.params["dimension_numbers"]
    _, index_shape, update_shape = map(atom_shape, eqn.invars)
    indexed = numbers.scatter_dims_to_operand_dims
    batches = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    implicit = (*numbers.inserted_window_dims, *batches.values())
    explicit = [axis for axis in range(len(part.shape)) if axis not in implicit]
    windows = dict(zip(numbers.update_window_dims, explicit, strict=True))
    widths = [1] * len(part.shape)
    for update_axis, axis in windows.items():
        widths[axis] = update_shape[update_axis]

    # Along an axis that each update spans, or a batch axis, the updates are cut like the result.
    # Along one where each update has a single place, that place is renumbered.
    listing = [axis for axis in range(len(update_shape)) if axis not in windows]
    shared = {u: axis for u, axis in windows.items() if widths[axis] == part.shape[axis]}
    shared |= {listing[index_axis]: axis for index_axis, axis in batches.items()}
    placed = [axis for axis in indexed if widths[axis] == 1]
    part = part.widened(set(part.cut_axes) - {*shared.values(), *placed})

    def renumbered(starts: Any, axis: Axis) -> Any:
        if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
            starts = jnp.clip(starts, 0, part.shape[axis] - widths[axis])
        return _places(starts, part.lines[axis]) if axis in placed else starts

    def run(operand: Any, indices: Any, updates: Any) -> Any:
        if not set(placed) & set(part.cut_axes):
            return rebind(eqn, [operand, indices, updates], part)
        columns = jnp.unstack(_signed(indices), axis=-1)
        indices = jnp.stack(list(map(renumbered, columns, indexed)), axis=-1)
        return rebind(eqn, [operand, indices, updates], part, **_NO_PROMISES)

    needs = [part, part.moved(index_shape, batches), part.moved(update_shape, shared)]
    return packed_step(needs, part, run)


_NO_PROMISES = {
    "mode": lax.GatherScatterMode.FILL_OR_DROP,
    "indices_are_sorted": False,
    "unique_indices": False,
}


def _signed(indices: Any) -> Any:
    """Indices as ordinary integers. One that is too large for those stays too large."""
    indices, dtype = jnp.asarray(indices), jnp.result_type(int)
    if jnp.iinfo(indices.dtype).max > (largest := jnp.iinfo(dtype).max):
        indices = jnp.minimum(indices, largest)
    return indices.astype(dtype)


def _places(indices: Any, line: Line) -> Any:
    """Where each index stands in `line`. One that is not there gets a place out of range."""
    if line is None:
        return indices
    if isinstance(line, np.ndarray) and line[-1] - line[0] == len(line) - 1:
        return indices - int(line[0])
    sharding = jax.typeof(indices).sharding
    if is_split(sharding):
        everywhere = jax.reshard(indices, sharding.update(spec=PartitionSpec()))
        return jax.reshard(_places(everywhere, line), sharding)
    line = jnp.asarray(line, indices.dtype)
    method = "compare_all" if len(line) <= 64 else "scan_unrolled"
    first, last = (
        jnp.searchsorted(line, indices, side, method=method) for side in ("left", "right")
    )
    return jnp.where(first < last, first, len(line)).astype(indices.dtype)


@rule("dynamic_update_slice")
def _dynamic_update_slice(eqn: JaxprEqn, part: Part) -> Step | None:
    _, update, *starts = eqn.invars
    window = atom_shape(update)
    sliding = [axis for axis, width in enumerate(window) if width < part.shape[axis]]
    aval: Any = eqn.outvars[0].aval
    if is_split(aval.sharding):
        part = part.widened(sliding)
    needs = [part, Part(window, part.widened(sliding).lines), *map(whole, starts)]
    if not set(sliding) & set(part.cut_axes):
        return same_operation(eqn, needs, part)

    def run(operand: Any, update: Any, *starts: Any) -> Any:
        covered = jnp.ones(operand.shape, bool)
        for axis in sliding:
            start = jnp.clip(_signed(starts[axis]), 0, part.shape[axis] - window[axis])
            offsets = jnp.asarray(part.indices(axis), int) - start
            inside = (offsets >= 0) & (offsets < window[axis])
            covered &= lax.broadcast_in_dim(inside, operand.shape, [axis])
            update = jnp.take(update, offsets, axis, mode="clip")
        return lax.select(covered, update, operand)

    return packed_step(needs, part, run)


@rule("dynamic_slice")
def _dynamic_slice(eqn: JaxprEqn, part: Part) -> Step | None:
    shape = atom_shape(eqn.invars[0])
    part = part.widened(axis for axis, width in enumerate(part.shape) if width < shape[axis])
    needs = [Part(shape, part.lines), *map(whole, eqn.invars[1:])]
    return same_operation(eqn, needs, part, slice_sizes=part.packed_shape)
