"""From a model's leaves to the arrays of `params`, and back."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, ArrayLike

from treefreeze._regions.arrays import with_sharding
from treefreeze._regions.picks import Pick, packed_shape, take, within
from treefreeze._regions.region import Points, Region, put_by_gather
from treefreeze._rules.bounded import BoundedRule, onto_limits, packed_limits
from treefreeze._rules.low_rank import initial_factors
from treefreeze._rules.mapped import from_model, to_model
from treefreeze._rules.rule import first_element, reach_of
from treefreeze._split.layout import Layout, TrainedLeaf
from treefreeze._tree.leaves import as_strong_array, is_array, is_too_wide, is_traced, on_host
from treefreeze._types import NDArray, Operand, Operands


def take_sharded(pick: Pick, leaf: Any) -> ArrayLike:
    """The picked elements of a leaf, sharded like it as far as the packed shape allows."""
    values = take(pick, leaf)
    sharding = None if is_traced(values) else getattr(leaf, "sharding", None)
    if isinstance(pick, Region) and isinstance(sharding, NamedSharding):
        return jax.device_put(values, pick.packed_sharding(sharding))
    return values


def initial_arrays(
    layout: Layout,
    leaves: Sequence[Any],
    known: Mapping[int, Pick] | None = None,
    *,
    check_limits: bool = True,
) -> list[Array]:
    """The arrays of `params` for a model's leaves. It checks that they obey the rules.

    `known` has, by position, free elements that the caller will overwrite. Training may have taken
    those to where a map has no inverse.
    """
    rules: Any = layout.rules
    free = {
        leaf.position: as_strong_array(take_sharded(leaf.free, leaves[leaf.position])).astype(
            layout.dtype_in_params(leaf)
        )
        for leaf in layout.trained
        if leaf.free is not False and not leaf.factoring
    }
    for leaf in layout.trained:
        if leaf.sources:
            _check_tie(layout, leaf, leaves, free)
    limits, arrays = limits_of(layout) if check_limits else {}, []
    for leaf in layout.trained:
        position = leaf.position
        name, shape = layout.names[position], layout.outline.shapes[position]
        if leaf.factoring:
            rule, dtype = rules[leaf.factoring.rule], layout.dtype_in_params(leaf)
            arrays += initial_factors(rule, leaf.factoring, name, shape, leaf.pick, dtype)
        elif leaf.free is not False:
            values, dtype = free[position], _dtype(leaf)
            if position in limits:
                low, high = limits[position]
                values = onto_limits(values, low, high, name, shape, dtype, leaf.free)
            for index, pick in leaf.mappings:
                skipped = within(leaf.free, (known or {}).get(position, False))
                place = name, shape, leaf.free
                values = from_model(rules[index], pick, values, skipped, *place)
            arrays.append(values)
    return arrays


def _dtype(leaf: TrainedLeaf) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(leaf.dtype)


def _check_tie(layout: Layout, leaf: Any, leaves: Sequence[Any], free: dict[int, Array]) -> None:
    own, (first, *_) = leaves[leaf.position], leaf.sources.positions
    if leaf.sources.index is None and own is leaves[first]:
        return
    own, wanted = jnp.asarray(take(leaf.pick, own)), leaf.sources.read(free, _dtype(leaf))
    if is_traced(own) or is_traced(wanted):
        return
    own, wanted = on_host(own), on_host(wanted).astype(own.dtype)
    if (wrong := np.asarray((own != wanted) & ((own == own) | (wanted == wanted)))).any():
        names, shapes = layout.names, layout.outline.shapes
        element, place = first_element(
            names[leaf.position], shapes[leaf.position], leaf.pick, wrong
        )
        source = place if leaf.sources.index is None else int(np.ravel(leaf.sources.index)[place])
        position, *later = leaf.sources.positions
        while source >= free[position].size:
            source, position = source - free[position].size, later.pop(0)
        [pick] = (other.free for other in layout.trained if other.position == position)
        flags = np.arange(source + 1) == source
        leader, _ = first_element(names[position], shapes[position], pick, flags)
        raise ValueError(
            f"{element} starts at {own.flat[place]}, but is tied to {leader}, which starts at "
            f"{wanted.flat[place]}.\n  Give tied elements the same value first."
        )


def limits_of(layout: Layout) -> dict[int, tuple[Array, Array]]:
    """By position, the low and high limits of the free elements of each leaf that has any."""
    rules = [rule for rule in layout.rules if isinstance(rule, BoundedRule)]
    reaches = [reach_of(rule)[0] for rule in rules]
    by_position = {leaf.position: leaf for leaf in layout.trained}
    limits: dict[int, Any] = {}

    def so_far(position: int) -> tuple[Array, ...]:
        leaf = by_position[position]
        shape = packed_shape(leaf.free, layout.outline.shapes[position])
        none = (jnp.full(shape, x, layout.dtype_in_params(leaf)) for x in (-np.inf, np.inf))
        return limits.get(position) or tuple(none)

    def tighten(position: int, low: Array, high: Array) -> None:
        least, most = so_far(position)
        limits[position] = (
            jnp.maximum(least, low.reshape(least.shape).astype(least.dtype)),
            jnp.minimum(most, high.reshape(most.shape).astype(most.dtype)),
        )

    for (rule, reached), leaf in itertools.product(
        zip(rules, reaches, strict=True), layout.trained
    ):
        position, shape = leaf.position, layout.outline.shapes[leaf.position]
        if reached[position] is False or leaf.factoring:
            continue
        low, high = packed_limits(rule, reached[position], shape, _dtype(leaf), leaf.pick)
        if not leaf.sources or leaf.sources.index is None:
            tighten(leaf.sources.positions[0] if leaf.sources else position, low, high)
            continue
        sizes = [so_far(source)[0].size for source in leaf.sources.positions]
        low = jnp.full(sum(sizes), -np.inf, low.dtype).at[leaf.sources.index].max(low)
        high = jnp.full(sum(sizes), np.inf, high.dtype).at[leaf.sources.index].min(high)
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        for source, (start, stop) in zip(leaf.sources.positions, edges, strict=True):
            tighten(source, low[start:stop], high[start:stop])
    return limits


def within_limits(layout: Layout, arrays: Sequence[Operand]) -> Operands:
    """Check the arrays of `params` against their bounds, as `onto_limits` checks a model's."""
    limits, result = limits_of(layout), []
    for (leaf, _, name, shape, free), values in zip(layout.parameters, arrays, strict=True):
        if leaf.position in limits:
            low, high = limits[leaf.position]
            values = onto_limits(values, low, high, name, shape, _dtype(leaf), free)
        result.append(values)
    return result


def projected(layout: Layout, arrays: Sequence[Operand]) -> Operands:
    """The arrays of `params`, clipped to their bounds."""
    limits = limits_of(layout)
    return [
        jnp.clip(values, *limits[leaf.position]) if leaf.position in limits else values
        for (leaf, *_), values in zip(layout.parameters, arrays, strict=True)
    ]


def misfit_of_maps(layout: Layout, arrays: Sequence[Operand], leaves: Sequence[Any]) -> str | None:
    """The name of a leaf whose values differ from what its maps make of `arrays`, if any."""
    mapped = [leaf for leaf in layout.trained if leaf.mappings]
    values = trained_values(layout, arrays) if mapped else {}
    for leaf in mapped:
        found, wanted = (
            on_host(x).astype(complex)
            for x in (values[leaf.position], take(leaf.pick, leaves[leaf.position]))
        )
        tolerance = max(1e-4, 2 * float(jnp.finfo(leaf.dtype).eps))
        if not np.allclose(found, wanted, tolerance, tolerance * abs(wanted).max(initial=0), True):
            return layout.names[leaf.position]
    return None


def trained_values(layout: Layout, arrays: Sequence[Operand]) -> dict[int, Any]:
    """By position, each trained leaf's packed values in its own dtype, or its two factors."""
    free: dict[int, Any] = {}
    for parameter, array in zip(layout.parameters, arrays, strict=True):
        leaf = parameter.leaf
        if parameter.factor == "up":
            array = free[leaf.position], array
        free[leaf.position] = to_model(layout.rules, leaf.mappings, array)
    values, dtypes = {}, {leaf.position: _dtype(leaf) for leaf in layout.trained}
    for leaf in layout.trained:
        dtype = dtypes[leaf.position]
        if leaf.sources:
            # A follower of another dtype gets its leader's value, and not that one's master.
            rounded = {
                p: jnp.asarray(free[p]).astype(dtypes[p])
                for p in leaf.sources.positions
                if dtypes[p] != dtype
            }
            own = leaf.sources.read(collections.ChainMap(rounded, free), dtype)
        else:
            own = free[leaf.position]
        if not leaf.factoring and jnp.result_type(own) != dtype:
            own = jnp.asarray(own).astype(dtype)
        values[leaf.position] = own
    return values


def whole_leaf(leaf: TrainedLeaf, base: Any, values: Any) -> NDArray:
    """A trained leaf as one array, from what the layout keeps of it and its `trained_values`."""
    pick = leaf.pick
    if leaf.factoring:
        return leaf.factoring.merged(base, pick, *values)
    if isinstance(pick, Points) and leaf.places is not None and not is_too_wide(base):
        return put_by_gather(pick, leaf.places, base, values)
    return (
        pick.put(base, values) if isinstance(pick, Region) else with_sharding(values, leaf.sharding)
    )


def model_leaves(
    layout: Layout,
    arrays: Sequence[Operand],
    build: Callable[[TrainedLeaf, Any, Any], Any] = whole_leaf,
) -> list[Any]:
    """The model's leaves for the arrays of `params`. `build` makes each one that trains."""
    leaves, values = list(layout.kept), trained_values(layout, arrays)
    for leaf in layout.trained:
        leaves[leaf.position] = build(leaf, leaves[leaf.position], values[leaf.position])
    return [leaves[layout.outline.first(position)] for position in range(len(leaves))]


def plain_leaves(layout: Layout, arrays: Sequence[Operand], *, merge: bool = True) -> list[Any]:
    """The leaves of the model that `combine` gives. Without `merge`, factors are left out."""

    def build(leaf: TrainedLeaf, base: Any, values: Any) -> NDArray:
        whole = base if leaf.factoring and not merge else whole_leaf(leaf, base, values)
        # JAX trains a rounded copy of a float64 NumPy array, but the model keeps its dtype.
        if is_array(whole) and whole.dtype != leaf.dtype and not is_traced(whole):
            return on_host(whole).astype(leaf.dtype)
        return whole

    return model_leaves(layout, arrays, build)
