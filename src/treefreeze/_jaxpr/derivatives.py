"""Differentiate flat lists of values, keeping track of which derivatives are exactly zero.

A tangent that is known to be zero is `None` here. An array of zeros would not do: multiplied by an
infinite slope it gives NaN, where JAX itself would have skipped the product.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import JaxprEqn

from treefreeze._jaxpr.walk import ClosedJaxpr, bind, is_inexact

ListFunction = Callable[[list[Any]], list[Any]]


def chosen(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def substituted(items: Sequence[Any], flags: Sequence[bool], new: Sequence[Any]) -> list[Any]:
    """`items`, with the flagged ones taken from `new` in turn."""
    supply = iter(new)
    return [next(supply) if flag else item for item, flag in zip(items, flags, strict=True)]


def spread(new: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """The inverse of `chosen`, with `None` in the gaps."""
    return substituted([None] * len(flags), flags, new)


def jvp(fun: ListFunction, args: list[Any], tangents: list[Any]) -> tuple[list[Any], list[Any]]:
    """`jax.jvp`, with `None` for each tangent, in or out, that is known to be zero."""
    moving = [tangent is not None for tangent in tangents]
    moved: list[bool] = []

    def note(outputs: list[Any], slopes: list[Any], _: None) -> tuple[list[Any], list[Any]]:
        moved[:] = [slope is not None for slope in slopes]
        return outputs, slopes

    def watched(values: list[Any]) -> list[Any]:
        return with_jvp(list, note, fun(substituted(args, moving, values)))

    outputs, slopes = jax.jvp(watched, (chosen(args, moving),), (chosen(tangents, moving),))
    moved = moved or [False] * len(outputs)
    return outputs, spread(chosen(slopes, moved), moved)


def with_jvp(
    fun: ListFunction,
    rule: Callable[..., Any],
    args: list[Any],
    extra: Any = None,
    name: str = "nan_safe",
) -> list[Any]:
    """Call `fun(args)`, to be differentiated by `rule(args, tangents, extra)`.

    The rule may run long after this call, so any traced value that it needs goes in `extra`.
    """

    custom = jax.custom_jvp(lambda args, extra: fun(args))
    custom.fun.__name__ = name

    @functools.partial(custom.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        args, extra = primals
        outputs, slopes = rule(args, [None if _is_zero(t) else t for t in tangents[0]], extra)
        return outputs, [
            zero_from_primal(output, symbolic_zeros=True) if slope is None else slope
            for output, slope in zip(outputs, slopes, strict=True)
        ]

    return custom(args, extra)


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or jax.typeof(tangent).dtype == jax.dtypes.float0


@jax.custom_jvp
def borrow_slope(value: Any, lender: Any) -> Any:
    """`value`, with the derivatives of `lender`."""
    return value


borrow_slope.defjvp(lambda primals, tangents: (borrow_slope(*primals), tangents[1]))


def vjp(eqn: JaxprEqn, operands: list[Any], moving: Sequence[bool]) -> tuple[list[Any], Any]:
    """An equation's results, and a pullback from its inexact results to the `moving` operands."""

    def run(values: list[Any]) -> tuple[list[Any], list[Any]]:
        results = bind(eqn, substituted(operands, moving, values))
        return chosen(results, inexact_results(eqn)), results

    _, pullback, results = jax.vjp(run, chosen(operands, moving), has_aux=True)
    return results, pullback


def inexact_results(eqn: JaxprEqn) -> list[bool]:
    return [is_inexact(var) for var in eqn.outvars]


def trace_primal(eqn: JaxprEqn, moving: Sequence[bool]) -> ClosedJaxpr:
    """An equation as it runs while it is being differentiated, `operands -> results`."""
    return jax.make_jaxpr(lambda args: vjp(eqn, args, moving)[0])([x.aval for x in eqn.invars])


def trace_jvp(eqn: JaxprEqn, moving: Sequence[bool]) -> tuple[ClosedJaxpr, list[bool]]:
    """An equation's derivative, `(*operands, *tangents) -> (*results, *tangents)`.

    Only the `moving` operands have a tangent. The flags returned say which results have one.
    """
    avals = [atom.aval for atom in eqn.invars]
    closed, (_, slopes) = jax.make_jaxpr(
        lambda args, tangents: jvp(functools.partial(bind, eqn), args, spread(tangents, moving)),
        return_shape=True,
    )(avals, [aval.to_tangent_aval() for aval in chosen(avals, moving)])
    return closed, [slope is not None for slope in slopes]


def trace_vjp(eqn: JaxprEqn, moving: Sequence[bool]) -> ClosedJaxpr:
    """An equation's derivative, `(*operands, *cotangents) -> cotangents of the moving operands`."""
    cotangents = [var.aval.to_tangent_aval() for var in eqn.outvars if is_inexact(var)]
    return jax.make_jaxpr(lambda args, cts: vjp(eqn, args, moving)[1](cts))(
        [atom.aval for atom in eqn.invars], cotangents
    )
