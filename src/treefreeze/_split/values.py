"""From a model's leaves to the arrays of `params`, and back."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, ArrayLike

from treefreeze._errors import quoted
from treefreeze._regions.arrays import with_sharding
from treefreeze._regions.picks import Pick, take
from treefreeze._regions.region import Points, Region, put_by_gather
from treefreeze._rules.bounded import onto_limits
from treefreeze._rules.codes import Codes, expanded
from treefreeze._rules.rule import first_element
from treefreeze._split.layout import Layout, TrainedLeaf
from treefreeze._split.limits import limits_in_model
from treefreeze._tree.leaves import as_strong_array, is_array, is_too_wide, is_traced, on_host
from treefreeze._types import NDArray, Operand


def take_sharded(pick: Pick, leaf: Any) -> ArrayLike:
    """The picked elements of a leaf, sharded like it as far as the packed shape allows."""
    values = take(pick, leaf)
    sharding = None if is_traced(values) else getattr(leaf, "sharding", None)
    if isinstance(pick, Region) and isinstance(sharding, NamedSharding):
        return jax.device_put(values, pick.packed_sharding(sharding))
    return values


def with_codes(
    layout: Layout, leaves: Sequence[Any], known: Mapping[int, Codes] | None = None
) -> Layout:
    """A planned layout, with the codes of the model's `leaves`, or those `known` to be theirs."""
    found: dict[int, Codes] = {}
    by_array: dict[object, Codes] = {}  # One array at two places is kept once.
    for position, planned in layout.codes.items():
        leaf, key = leaves[position], (id(leaves[position]), planned.kind)
        if known and position in known and known[position].kind == planned.kind:
            found[position] = known[position]
        elif not isinstance(leaf, jax.ShapeDtypeStruct):
            found[position] = by_array[key] = by_array.get(key) or planned.of(leaf)
            is_finite = jnp.isfinite(found[position].scales).all()
            if not (is_traced(is_finite) or is_finite):
                raise ValueError(
                    f"{quoted(layout.names[position])} cannot be quantised, since some of it is "
                    "not finite in float32.\n  Replace those elements, or take it out of the spec "
                    "of `quantized` with `-`."
                )
    return layout.replacing(found)


def without_codes(layout: Layout) -> Layout:
    """The layout with its quantised leaves expanded."""
    return layout.replacing({position: expanded(x) for position, x in layout.codes.items()})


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
    sites, free = layout.sites, {}
    for leaf in layout.trained:
        if leaf.free is not False and not leaf.form.keeps_base:
            site, values = sites[leaf.position], take_sharded(leaf.free, leaves[leaf.position])
            free[leaf.position] = as_strong_array(values).astype(site.dtype_in_params(site.dtype))
    for leaf in layout.trained:
        if leaf.sources:
            _check_tie(layout, leaf, leaves, free)
    limits, arrays = limits_in_model(layout) if check_limits else {}, []
    for leaf in (leaf for leaf in layout.trained if leaf.free is not False):
        position, site = leaf.position, sites[leaf.position]
        values = free.get(position, layout.codes.get(position, leaves[position]))
        if position in limits:
            values = onto_limits(values, *limits[position], site)
        arrays += leaf.form.start(layout.rules, site, values, (known or {}).get(position, False))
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
            f"{wanted.flat[place]}.\n  Give tied elements the same value first. If one is "
            "to be a function of the other, use `derived`."
        )


def misfit_of_maps(layout: Layout, arrays: Sequence[Operand], leaves: Sequence[Any]) -> str | None:
    """The name of a leaf whose values differ from what its maps make of `arrays`, if any."""
    mapped = [leaf for leaf in layout.trained if leaf.form.kind and not leaf.form.keeps_base]
    values = trained_values(layout, arrays) if mapped else {}
    for leaf in mapped:
        found, wanted = (
            on_host(x).astype(complex)
            for x in (values[leaf.position], take(leaf.pick, leaves[leaf.position]))
        )
        tolerance = max(1e-4, 2 * float(jnp.finfo(leaf.dtype).eps))
        largest = abs(wanted).max(initial=0, where=np.isfinite(wanted))
        if not np.allclose(found, wanted, tolerance, tolerance * largest, True):
            return layout.names[leaf.position]
    return None


def trained_values(layout: Layout, arrays: Sequence[Operand]) -> dict[int, Any]:
    """By position, each trained leaf's packed values in its own dtype, or its adapter's arrays."""
    forms = {leaf.position: leaf.form for leaf in layout.trained}
    free = {p: forms[p].values(own) for p, own in layout.by_leaf(arrays).items()}
    values, sites = {}, layout.sites
    for leaf in layout.trained:
        dtype = sites[leaf.position].dtype
        if leaf.sources:
            # A follower of another dtype gets its leader's value, and not that one's master.
            rounded = {
                p: jnp.asarray(free[p]).astype(sites[p].dtype)
                for p in leaf.sources.positions
                if sites[p].dtype != dtype
            }
            own = leaf.sources.read(collections.ChainMap(rounded, free), dtype)
        else:
            own = free[leaf.position]
        if not leaf.form.keeps_base and jnp.result_type(own) != dtype:
            own = jnp.asarray(own).astype(dtype)
        values[leaf.position] = own
    return values


def whole_leaf(leaf: TrainedLeaf, base: Any, values: Any) -> NDArray:
    """A trained leaf as one array, from what the layout keeps of it and its `trained_values`."""
    pick = leaf.pick
    if leaf.form.keeps_base:
        return leaf.form.merged(base, pick, values)
    if isinstance(pick, Points) and leaf.places is not None and not is_too_wide(base):
        return put_by_gather(pick, leaf.places, base, values)
    return (
        pick.put(base, values) if isinstance(pick, Region) else with_sharding(values, leaf.sharding)
    )


def trained_leaves(
    layout: Layout,
    arrays: Sequence[Operand],
    build: Callable[[TrainedLeaf, Any, Any], Any] = whole_leaf,
) -> list[Any]:
    """The leaves that `with_derived` takes, for the arrays of `params`. `build` makes each one."""
    leaves, values = list(layout.kept), trained_values(layout, arrays)
    for leaf in layout.trained:
        leaves[leaf.position] = build(leaf, leaves[leaf.position], values[leaf.position])
    return leaves


def with_derived(layout: Layout, leaves: Sequence[Any]) -> list[Any]:
    """The model's leaves, with its derived elements up to date and its shared leaves in place."""
    leaves, firsts = list(leaves), list(map(layout.outline.first, range(len(leaves))))
    for derivation in layout.derivations:
        leaves[derivation.position] = derivation.blanked(leaves[derivation.position])
    changing = layout.sites.keys() | {derivation.position for derivation in layout.derivations}
    for derivation in layout.derivations:
        # A function sees JAX arrays where it would under `jit`.
        seen = [jnp.asarray(leaves[p]) if p in changing else leaves[p] for p in firsts]
        values = derivation.values(derivation.fun(layout.unflatten(seen)))
        leaves[derivation.position] = derivation.put(leaves[derivation.position], values)
    return [leaves[position] for position in firsts]


def model_leaves(layout: Layout, arrays: Sequence[Operand]) -> list[Any]:
    """The model's leaves for the arrays of `params`."""
    return with_derived(layout, trained_leaves(without_codes(layout), arrays))


def plain_leaves(layout: Layout, arrays: Sequence[Operand], *, merge: bool = True) -> list[Any]:
    """The leaves of the model that `combine` gives.

    Without `merge`, adapters are left out and quantised leaves stay `Codes`.
    """
    adapted = (x.position for x in layout.trained if x.form.keeps_base)
    bases = set() if merge else {*adapted, *layout.codes}

    def build(leaf: TrainedLeaf, base: Any, values: Any) -> Any:
        is_needed = leaf.position not in bases or layout.derivations
        return whole_leaf(leaf, base, values) if is_needed else base

    def plain(position: int, leaf: Any) -> Any:
        if position in bases:
            return layout.kept[position]
        # JAX trains a rounded copy of a float64 NumPy array, but the model keeps its dtype.
        dtype = dtypes.get(position)
        if dtype is not None and is_array(leaf) and leaf.dtype != dtype and not is_traced(leaf):
            return on_host(leaf).astype(dtype)
        return leaf

    dtypes = {x.position: x.dtype for x in (*layout.trained, *layout.derivations)}
    dtypes |= {position: codes.dtype for position, codes in layout.codes.items()}
    source = without_codes(layout) if merge or layout.derivations else layout
    leaves = with_derived(layout, trained_leaves(source, arrays, build))
    firsts = list(map(layout.outline.first, range(len(leaves))))
    leaves = [plain(p, leaf) if p == firsts[p] else None for p, leaf in enumerate(leaves)]
    return [leaves[position] for position in firsts]
