"""Rules for the operations that round or compare, where the noise comes in."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from treefreeze import _compat
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import atom_shape, aval_of, is_inexact
from treefreeze._jaxpr.dataflow import LazyRun
from treefreeze._jaxpr.source import attributed, has_user_frame, locate
from treefreeze._jaxpr.walk import any_nested, bind, function_name, inline_calls, sub_jaxprs
from treefreeze._soft.indexing import is_soft_call
from treefreeze._soften.draws import NOBODY
from treefreeze._soften.softener import Softener, softens, union_of_masks
from treefreeze._soften.values import (
    Perturbed,
    Rounded,
    Steps,
    Value,
    Values,
    as_float,
    is_perturbed,
)
from treefreeze._tree.leaves import at_least_float32
from treefreeze._types import Operand

# The result of each rounding in the cell that starts at the integer `n`, or is centred on it.
_IN_CELL: dict[str, Callable[[Array], Array]] = {
    "floor": lambda n: n,
    "ceil": lambda n: n + 1,
    "trunc": lambda n: jnp.where(n < 0, n + 1, n),
    "round": lambda n: n,
}
_SIGNS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}


def rounding_of(eqn: JaxprEqn) -> str | None:
    """The kind of rounding that a primitive is, if it is one."""
    if eqn.primitive.name != "convert_element_type":
        return eqn.primitive.name if eqn.primitive.name in _IN_CELL else None
    is_integer = jnp.issubdtype(aval_of(eqn.outvars[0]).dtype, jnp.integer)
    return "trunc" if is_integer and is_inexact(eqn.invars[0]) else None


@softens("ceil", "convert_element_type", "floor", "round")
def _round(softener: Softener, eqn: JaxprEqn, x: Value, kind: str | None = None) -> Values | None:
    if not (is_perturbed(x) and (kind := kind or rounding_of(eqn))):
        return None
    if isinstance(x, Perturbed) and x.unaveraged and not x.unaveraged.is_perturbed:
        return softener.apply(eqn, [x.unaveraged], is_due=True)  # It is integer code still.
    [hard], position = _hard_results(softener, eqn, [x]), softener.mean(x)
    return [_noisy(softener, position, kind, hard, union_of_masks([x]), key=x)]


def _hard_results(softener: Softener, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Operand]:
    return bind(eqn, list(map(softener.hard, operands)))


def _noisy(
    softener: Softener,
    position: Operand,
    kind: str,
    hard: Operand,
    mask: np.ndarray | None = None,
    key: Value | None = None,
    limits: tuple[int, int] | None = None,
) -> Value:
    """A rounding of `position` with noise, outside `mask` still `hard`.

    Roundings with the same `key` feel the same noise, so that `ceil(x) - floor(x)` is 1.
    """
    cell = _noisy, key or object(), kind == "round"
    if cell not in softener.cache:
        x = as_float(position.real, at_least_float32(position.real.dtype))
        x = x if kind == "round" else x - 0.5
        lower = jnp.floor(lax.stop_gradient(x))
        draw = softener.draw(softener.noise, jnp.where(jnp.isinf(lower), 0, x - lower))
        if draw and mask is not None:
            draw = draw.with_ids(np.where(mask, draw.ids, NOBODY))
        softener.cache[cell] = lower, draw
    lower, draw = softener.cache[cell]

    def at(steps: Steps) -> Operand:
        if steps is None:
            return hard
        result = _IN_CELL[kind](lower + as_float(steps[0], lower.dtype))
        result = (result.clip(*limits) if limits else result).astype(hard.dtype)
        return result if mask is None else jnp.where(mask, result, hard)

    return Rounded(hard.shape, hard.dtype, (draw,), at) if draw else hard


@softens(*_SIGNS)
def _compare(softener: Softener, eqn: JaxprEqn, *operands: Value) -> Values | None:
    # JAX's own functions compare only to choose among formulas for one smooth function.
    if not any(map(is_perturbed, operands)) or _is_in_jax(softener):
        return None
    if softener.threshold is None:
        return softener.report("stays hard without a `threshold`")
    [hard], (left, right) = _hard_results(softener, eqn, operands), map(softener.mean, operands)
    dtype = at_least_float32(left.dtype)
    margin = _SIGNS[eqn.primitive.name] * (as_float(left, dtype) - as_float(right, dtype))
    is_soft, mask = jnp.isfinite(margin), union_of_masks(operands)
    scale = jnp.maximum(jnp.abs(as_float(softener.threshold, dtype)), 1e-18)
    chance = jax.nn.sigmoid(jnp.where(is_soft, margin, 0) / scale)
    chance = jnp.where(is_soft if mask is None else is_soft & mask, chance, hard.astype(dtype))
    return [softener.with_mean(chance, hard.dtype, hard)]


@softens("stop_gradient")
def _stop(softener: Softener, eqn: JaxprEqn, x: Value) -> Values | None:
    if isinstance(x, Rounded) and _is_in_jax(softener):  # as for the maximum that softmax subtracts
        return None
    [result] = bind(eqn, [softener.hard(x)])
    softener.cache[x, "stopped"] = result
    return [result]


def _is_in_jax(softener: Softener) -> bool:
    return softener.in_jax or bool(locate(softener.path).inside)


@softens("approx_top_k", "sign", "top_k")
def _stay_hard(softener: Softener, eqn: JaxprEqn, x: Value) -> None:
    if is_perturbed(x) and not softener.in_jax:
        softener.report("stays hard")


@softens(*primitives.PLAIN_CALLS)
def _call(softener: Softener, eqn: JaxprEqn, *operands: Value) -> Values | None:
    """Go into a function, unless it is JAX's and rounds as a whole, or is smooth as a whole."""
    if is_soft_call(eqn):
        return None
    [body] = sub_jaxprs(eqn)
    file = body.jaxpr.debug_info.func_filename
    is_users = not _compat.is_jax_source(file)
    if is_users or (not softener.in_jax and any_nested(body.eqns, _is_users_call)):
        return softener.run(body, operands)
    name = _compat.public_name(function_name(eqn))
    if name in _FUNCTIONS and (results := _FUNCTIONS[name](softener, eqn, *operands)) is not None:
        return results
    if name == "heaviside":
        return _stay_hard(softener, eqn, operands[0])
    is_nearest = name == "map_coordinates" and "round" in map(rounding_of, inline_calls(body).eqns)
    if name in _SMOOTH or not (_compat.is_array_source(file) or is_nearest):
        if any(map(is_perturbed, operands)) and not all(map(is_inexact, eqn.outvars)):
            softener.report("stays hard")
        return None
    [body] = sub_jaxprs(attributed(eqn, eqn))
    return dataclasses.replace(softener, in_jax=True).run(body, operands)


def _is_users_call(eqn: JaxprEqn) -> bool:
    """Whether an operation that may round or compare is in a function that was passed to JAX's."""
    may_soften = eqn.primitive.name in (*_SIGNS, *primitives.PLAIN_CALLS) or rounding_of(eqn)
    return bool(may_soften) and has_user_frame(eqn)


def _divide(softener: Softener, eqn: JaxprEqn, *operands: Value) -> Values | None:
    """`//` or `divmod`. JAX finds the quotient of floats from their remainder."""
    if not (any(map(is_perturbed, operands)) and is_inexact(eqn.outvars[0])):
        return None
    [body], arrays = sub_jaxprs(eqn), list(map(softener.array, operands))
    remainder = next(x for x in body.eqns if x.primitive.name == "rem")
    quotient = jnp.divide(*LazyRun(body, arrays).values(remainder.invars))
    hard, *rest = bind(eqn, arrays)
    mask = union_of_masks(operands)
    rounded = _noisy(softener, quotient, "floor", hard, mask)
    return [rounded, *(Perturbed(x, mask) for x in rest)]


def _search(softener: Softener, eqn: JaxprEqn, edges: Value, x: Value, *sorter: Any) -> Values:
    """`searchsorted`, as the floor of a position that grows by 1 across each bin."""
    if not (is_perturbed(x) or is_perturbed(edges)):
        is_pointwise = not (sorter or isinstance(edges, Rounded)) and _is_plain_search(eqn)
        return (softener.defer if is_pointwise else softener.apply)(eqn, [edges, x, *sorter])
    if sorter or not _is_plain_search(eqn):
        softener.report("stays hard with a `sorter`, or under `vmap` over bins or a later axis")
        return list(_hard_results(softener, eqn, [edges, x, *sorter]))
    [index] = bind(eqn, lax.stop_gradient([softener.array(edges), softener.array(x)]))
    [hard] = _hard_results(softener, eqn, [edges, x])
    arrays = softener.mean(edges), softener.mean(x)
    dtype = at_least_float32(jnp.result_type(*arrays))
    points, values = (as_float(array, dtype) for array in arrays)
    count = len(points)
    # The two outer bins have no end, and take the width of the next. One edge has a width of 1.
    inner = jnp.clip(index, 1, max(count - 1, 1))
    start, end = points[inner - 1], points[inner] if count > 1 else points[0] + 1
    is_known = jnp.isfinite(values) & jnp.isfinite(end - start) & (end != start)
    start, end, values = (jnp.where(is_known, y, z) for y, z in [(start, 0), (end, 1), (values, 0)])
    position = jnp.where(is_known, inner + (values - start) / (end - start), index + 0.5)
    mask = None if is_perturbed(edges) else union_of_masks([x])
    return [_noisy(softener, position, "floor", hard, mask, limits=(0, count))]


def _is_plain_search(eqn: JaxprEqn) -> bool:
    """Whether it has one vector of edges, and leaves each value in its place."""
    (edges, values), shape = map(aval_of, eqn.invars), atom_shape(eqn.outvars[0])
    if edges.ndim != 1 or not edges.size or values.shape != shape:
        return False
    if len(set(shape)) == len(shape):
        return True
    # `vmap` over a later axis may have transposed the result, without changing its shape.
    grid = np.indices([n for n in shape if n != 1])
    is_above = np.all(grid[:-1] >= grid[1:], axis=0).reshape(shape)
    with jax.ensure_compile_time_eval():
        inputs = np.ones(edges.shape, edges.dtype), (2 * is_above).astype(values.dtype)
        return np.array_equal(np.asarray(bind(eqn, inputs)[0]) > 0, is_above)


def _interpolate(softener: Softener, eqn: JaxprEqn, x: Value, *others: Value) -> Values | None:
    is_pointwise = atom_shape(eqn.invars[0]) == atom_shape(eqn.outvars[0])
    is_pointwise &= all(len(atom_shape(y)) < 2 for y in eqn.invars[1:])
    if is_pointwise and isinstance(x, Rounded) and not any(isinstance(y, Rounded) for y in others):
        return softener.defer(eqn, [x, *others])
    return None


_FUNCTIONS: dict[str, Callable[..., Values | None]] = {
    "divmod": _divide,
    "fix": functools.partial(_round, kind="trunc"),
    "floor_divide": _divide,
    "interp": _interpolate,
    "searchsorted": _search,
    "trunc": functools.partial(_round, kind="trunc"),
}
# These round inside, yet have true derivatives.
_SMOOTH = frozenset(
    [
        "frexp",
        "interp",
        "ldexp",
        "median",
        "nanmedian",
        "nanpercentile",
        "nanquantile",
        "percentile",
        "quantile",
        "unwrap",
    ]
)
