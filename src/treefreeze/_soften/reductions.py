"""Rules for the operations that mix elements along some axes."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import atom_shape, aval_of, dot_axes, is_inexact
from treefreeze._jaxpr.walk import apply
from treefreeze._soften.draws import combinations
from treefreeze._soften.softener import MOST_WHEN_DUE, Softener, softens
from treefreeze._soften.values import (
    Rounded,
    Value,
    Values,
    are_shared,
    by_position,
    draws_of,
    is_perturbed,
)

_SUMS = "cumsum", "reduce_sum"
_OF_NUMBERS = *_SUMS, "cummax", "cummin", "cumprod", "reduce_max", "reduce_min", "reduce_prod"
_OF_BOOLEANS = "reduce_and", "reduce_or"
_ORDERINGS = "argmax", "argmin", "sort"


@softens(*_OF_NUMBERS, *_OF_BOOLEANS, *_ORDERINGS)
def _reduce(softener: Softener, eqn: JaxprEqn, *operands: Value) -> Values | None:
    name, params, aval = eqn.primitive.name, eqn.params, aval_of(eqn.outvars[0])
    if name in _ORDERINGS and is_perturbed(operands[0]) and not is_inexact(eqn.outvars[-1]):
        softener.report("stays hard")
    if not any(map(draws_of, operands)):
        return None
    axes = list(map(int, params.get("axes", [params.get("axis", params.get("dimension"))])))
    is_sum, rank = name in _SUMS, len(atom_shape(eqn.invars[0]))
    is_mixed = not all(x.is_shared_along(axes) for own in operands for x in draws_of(own))
    is_float_sum = is_sum and is_inexact(eqn.outvars[0])
    if not (is_mixed and is_float_sum) and (
        exact := _shared_along(operands, [axes] * len(operands))
    ):
        kept = [axis for axis in range(rank) if axis not in axes or aval.ndim == rank]
        places = {axis: i for i, axis in enumerate(kept)}
        draws = [[x.along(places, aval.ndim) for x in draws_of(operand)] for operand in exact]
        flags = {"is_due": is_sum, "is_linear": is_sum}
        return softener.defer(eqn, exact, [draws] * len(eqn.outvars), None, **flags)
    if name in _OF_NUMBERS:
        return [softener.with_mean(apply(eqn, [softener.mean(operands[0])]), aval.dtype)]
    if name in _OF_BOOLEANS and aval.dtype == jnp.bool_:
        chances = softener.mean(operands[0])
        if name == "reduce_and":
            return [softener.with_mean(lax.reduce_prod(chances, axes), aval.dtype)]
        return [softener.with_mean(1 - lax.reduce_prod(1 - chances, axes), aval.dtype)]
    return None


@softens(*primitives.CONTRACTIONS, "fft", "reduce_window_sum")
def _contract(softener: Softener, eqn: JaxprEqn, *operands: Value) -> Values | None:
    if not (rounded := [x for x in operands if isinstance(x, Rounded)]):
        return None
    is_float = is_inexact(eqn.outvars[0])
    if are_shared(operands) and (len(rounded) > 1 or not is_float):
        return softener.apply(eqn, operands, is_due=True)
    if eqn.primitive.name == "dot_general" and not is_float:
        summed = [list(map(int, axes)) for axes in eqn.params["dimension_numbers"][0]]
        if exact := _shared_along(operands, summed):
            rank, pairs = len(atom_shape(eqn.outvars[0])), zip(exact, dot_axes(eqn), strict=True)
            draws = [[draw.along(axes, rank) for draw in draws_of(x)] for x, axes in pairs]
            return softener.defer(eqn, exact, [draws], is_due=True)
    changes = {} if is_float else dict.fromkeys(eqn.params.keys() & {"preferred_element_type"})
    result = apply(eqn, list(map(softener.mean, operands)), **changes)
    return [softener.with_mean(result, aval_of(eqn.outvars[0]).dtype)]


def _shared_along(operands: Sequence[Value], axes: Sequence[list[int]]) -> Values:
    """The operands with draws that are shared along those axes; or none, if that takes too many.

    So the coordinates of a point stay exact when they are summed to a flat index.
    """
    results, added = [], []
    for x, own in zip(operands, axes, strict=True):
        for draw in (draw for draw in draws_of(x) if not draw.is_shared_along(own)):
            added += [draw] * min(math.prod(draw.ids.shape[axis] for axis in own), 99)
        if len(added) > MOST_WHEN_DUE or (added and combinations(added, 16) > 2**16):
            return []
        results.append(functools.reduce(by_position, own, x))
    return results
