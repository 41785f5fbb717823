"""The limits that a split's rules put on the arrays of `params`."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from treefreeze._regions.picks import packed_shape
from treefreeze._rules.bounded import onto_limits
from treefreeze._split.layout import Layout
from treefreeze._types import Operand, Operands

# By position, the low and high limits of each leaf that has any.
Limits = dict[int, tuple[Array, Array]]


def limits_in_model(layout: Layout) -> Limits:
    """The limits of the free elements, in the model's units. A tie has those of all its members."""
    leaves = {leaf.position: leaf for leaf in layout.trained if not leaf.form.keeps_base}
    sites = {position: layout.sites[position] for position in leaves}
    limits: Limits = {}

    def so_far(position: int) -> tuple[Array, ...]:
        site = sites[position]
        shape, dtype = packed_shape(site.free, site.shape), site.dtype_in_params(site.dtype)
        return limits.get(position) or tuple(jnp.full(shape, x, dtype) for x in (-np.inf, np.inf))

    def tighten(position: int, low: Array, high: Array) -> None:
        least, most = so_far(position)
        limits[position] = (
            jnp.maximum(least, low.reshape(least.shape).astype(least.dtype)),
            jnp.minimum(most, high.reshape(most.shape).astype(most.dtype)),
        )

    for position, low, high in itertools.chain(*(rule._limits(sites) for rule in layout.rules)):
        sources = leaves[position].sources
        if not sources or sources.index is None:
            tighten(sources.positions[0] if sources else position, low, high)
            continue
        sizes = [so_far(source)[0].size for source in sources.positions]
        low = jnp.full(sum(sizes), -np.inf, low.dtype).at[sources.index].max(low)
        high = jnp.full(sum(sizes), np.inf, high.dtype).at[sources.index].min(high)
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        for source, (start, stop) in zip(sources.positions, edges, strict=True):
            tighten(source, low[start:stop], high[start:stop])
    return limits


def with_limits(layout: Layout) -> Layout:
    """The layout, once each form in other units than the model's has been told its limits."""
    if not any(leaf.form.kind for leaf in layout.trained):
        return layout
    with jax.ensure_compile_time_eval():
        limits, trained = limits_in_model(layout), list(layout.trained)
        for i, (leaf, site) in enumerate(zip(trained, layout.sites.values(), strict=True)):
            if own := limits.get(leaf.position):
                trained[i] = leaf._replace(form=leaf.form.within(layout.rules, site, *own))
    (kept, _, *children), static = layout.tree_flatten()
    return Layout.tree_unflatten(static, (kept, trained, *children))


def limits_of(layout: Layout) -> Limits:
    """The limits of the arrays of `params`."""
    limits = limits_in_model(layout)
    leaves = (leaf for leaf in layout.trained if leaf.position in limits)
    return {leaf.position: leaf.form.limits(*limits[leaf.position]) for leaf in leaves}


def within_limits(layout: Layout, arrays: Sequence[Operand]) -> Operands:
    """Check the arrays of `params` against their bounds, as `onto_limits` checks a model's."""
    limits, result = limits_of(layout), []
    for parameter, values in zip(layout.parameters, arrays, strict=True):
        if (position := parameter.leaf.position) in limits:
            site, kind = layout.sites[position], parameter.leaf.form.kind
            units = f", in the free numbers of `{kind}`" if kind else ""
            values = onto_limits(values, *limits[position], site, units)
        result.append(values)
    return result


def projected(layout: Layout, arrays: Sequence[Operand]) -> Operands:
    """The arrays of `params`, clipped to their bounds."""
    limits = limits_of(layout)
    return [
        jnp.clip(values, *limits[leaf.position]) if leaf.position in limits else values
        for (leaf, *_), values in zip(layout.parameters, arrays, strict=True)
    ]
