"""Differentiate flat lists of values, keeping track of which derivatives are exactly zero.

A tangent that is known to be zero is `None` here. An array of zeros would not do: multiplied by an
infinite derivative it gives NaN, where JAX itself would have skipped the product.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from treefreeze._compat import ClosedJaxpr, count_of_constants, primitive_name, trace_of
from treefreeze._jaxpr.atoms import is_inexact
from treefreeze._jaxpr.primitives import CUSTOM_JVPS, CUSTOM_VJPS
from treefreeze._jaxpr.source import blame
from treefreeze._jaxpr.walk import bind, nested, sub_jaxprs
from treefreeze._types import ListFunction, Operand, Operands, PyTree

_T = TypeVar("_T")


def chosen(items: Iterable[_T], flags: Sequence[bool]) -> list[_T]:
    """The items whose flags are true."""
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def substituted(items: Sequence[Any], flags: Sequence[bool], new: Sequence[Any]) -> list[Any]:
    """`items`, with the flagged ones taken from `new` in turn."""
    supply = iter(new)
    return [next(supply) if flag else item for item, flag in zip(items, flags, strict=True)]


def with_gaps(new: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    """The inverse of `chosen`, with `None` in the gaps."""
    return substituted([None] * len(flags), flags, new)


def jvp(
    fun: ListFunction, args: Operands, tangents: list[Operand | None]
) -> tuple[Operands, list[Operand | None]]:
    """`jax.jvp`, with `None` for each tangent, in or out, that is known to be zero."""
    perturbed = [tangent is not None for tangent in tangents]
    has_tangent: list[bool] = []

    def note(
        outputs: Operands, out_tangents: list[Operand | None], _: None
    ) -> tuple[Operands, list[Operand | None]]:
        has_tangent[:] = [tangent is not None for tangent in out_tangents]
        return outputs, out_tangents

    def watched(values: Operands) -> Operands:
        return with_jvp(list, note, fun(substituted(args, perturbed, values)))

    outputs, out_tangents = jax.jvp(
        watched, (chosen(args, perturbed),), (chosen(tangents, perturbed),)
    )
    has_tangent = has_tangent or [False] * len(outputs)
    return outputs, with_gaps(chosen(out_tangents, has_tangent), has_tangent)


def with_jvp(
    fun: ListFunction,
    rule: Callable[..., Any],
    args: Operands,
    extra: PyTree = None,
    name: str = "nan_safe",
) -> Operands:
    """Call `fun(args)`, to be differentiated by `rule(args, tangents, extra)`.

    The rule may run long after this call, so any traced value that it needs goes in `extra`.
    """

    custom = jax.custom_jvp(lambda args, extra: fun(args))
    custom.fun.__name__ = name

    @functools.partial(custom.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> tuple[Operands, list[Any]]:
        args, extra = primals
        outputs, out_tangents = rule(args, [None if _is_zero(t) else t for t in tangents[0]], extra)
        return outputs, [
            zero_from_primal(output, symbolic_zeros=True) if tangent is None else tangent
            for output, tangent in zip(outputs, out_tangents, strict=True)
        ]

    return custom(args, extra)


def _is_zero(tangent: Operand | SymbolicZero) -> bool:
    return isinstance(tangent, SymbolicZero) or jax.typeof(tangent).dtype == jax.dtypes.float0


def with_tangent_of(value: Operand, source: Operand) -> Operand:
    """`value`, differentiated as if it were `source`."""
    return _WITH_TANGENT_OF.bind(value, source)


def _batch(operands: Any, axes: Any) -> tuple[Operand, int]:
    return with_tangent_of(*jax.vmap(lambda *pair: pair, tuple(axes))(*operands)), 0


# A `custom_jvp` would not do: JAX discards its rule when it differentiates a `scan` a second time.
_WITH_TANGENT_OF = Primitive("with_tangent_of")
_WITH_TANGENT_OF.def_impl(lambda value, _: value)
_WITH_TANGENT_OF.def_abstract_eval(lambda value, _: value)
mlir.register_lowering(_WITH_TANGENT_OF, lambda _, value, __: [value])
ad.defjvp(_WITH_TANGENT_OF, None, lambda tangent, *_: tangent)
batching.primitive_batchers[_WITH_TANGENT_OF] = _batch


def vjp(
    eqn: JaxprEqn, operands: Operands, perturbed: Sequence[bool]
) -> tuple[Operands, Callable[..., Any]]:
    """An equation's results, and a pullback from the inexact ones to the `perturbed` operands."""

    def run(values: Operands) -> tuple[list[Any], list[Any]]:
        results = bind(eqn, substituted(operands, perturbed, values))
        return chosen(results, inexact_results(eqn)), results

    _, pullback, results = jax.vjp(run, chosen(operands, perturbed), has_aux=True)
    return results, pullback


def inexact_results(eqn: JaxprEqn) -> list[bool]:
    return [is_inexact(var) for var in eqn.outvars]


def trace_primal(eqn: JaxprEqn, perturbed: Sequence[bool]) -> ClosedJaxpr:
    """The jaxpr by which an equation computes its results while it is being differentiated."""
    return jax.make_jaxpr(lambda args: vjp(eqn, args, perturbed)[0])([x.aval for x in eqn.invars])


def trace_jvp(eqn: JaxprEqn, perturbed: Sequence[bool]) -> tuple[ClosedJaxpr, list[bool]]:
    """An equation's derivative, `(*operands, *tangents) -> (*results, *tangents)`.

    Only the `perturbed` operands have a tangent. The flags returned say which results have one.
    """
    avals = [atom.aval for atom in eqn.invars]
    closed, (_, out_tangents) = jax.make_jaxpr(
        lambda args, tangents: jvp(
            functools.partial(bind, eqn), args, with_gaps(tangents, perturbed)
        ),
        return_shape=True,
    )(avals, [aval.to_tangent_aval() for aval in chosen(avals, perturbed)])
    return closed, [tangent is not None for tangent in out_tangents]


def trace_vjp(eqn: JaxprEqn, perturbed: Sequence[bool]) -> ClosedJaxpr:
    """An equation's derivative, `(*operands, *cotangents) -> cotangents of perturbed operands`."""
    cotangents = [var.aval.to_tangent_aval() for var in eqn.outvars if is_inexact(var)]
    return jax.make_jaxpr(lambda args, cts: vjp(eqn, args, perturbed)[1](cts))(
        [atom.aval for atom in eqn.invars], cotangents
    )


def blame_stale_rule(closed: ClosedJaxpr, trace: object) -> str | None:
    """Name any custom derivative that closes over a value from the `trace` that made this jaxpr.

    JAX traces a rule only when it differentiates, and by then that value is gone.
    """
    custom = CUSTOM_JVPS | CUSTOM_VJPS

    def bodies(eqn: JaxprEqn) -> list[ClosedJaxpr]:
        # JAX itself refuses such a rule inside a `jit`, where those of most libraries are.
        return [] if primitive_name(eqn) in {"jit", *custom} else sub_jaxprs(eqn)

    def is_stale(eqn: JaxprEqn) -> bool:
        first = count_of_constants(eqn)
        try:
            rule = trace_vjp(eqn, [i >= first and is_inexact(x) for i, x in enumerate(eqn.invars)])
        except Exception as error:  # JAX raises any other one itself, if it does differentiate.
            return isinstance(error, jax.errors.UnexpectedTracerError)
        return any(trace_of(value) is trace for value in rule.consts)

    calls = (path for path in nested(closed.eqns, bodies) if primitive_name(path[-1]) in custom)
    why = "has a rule that closes over a value computed in the function"
    return next((blame(path, why) for path in calls if is_stale(path[-1])), None)
