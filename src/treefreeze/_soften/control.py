"""Rules for branches, and for the calls that change how a function is differentiated."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from treefreeze._compat import ClosedJaxpr, params_of, prevents_cse
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import aval_of
from treefreeze._jaxpr.walk import (
    any_nested,
    silence_jaxpr,
    sub_jaxprs,
    switch,
    trace_closure,
)
from treefreeze._nan_safe.nan_safe import run_repaired
from treefreeze._nan_safe.probe import is_repair, repaired_outputs, takes_subgradients
from treefreeze._soften.moves import guarded
from treefreeze._soften.roundings import rounding_of
from treefreeze._soften.softener import Softener, is_repeatable, softens
from treefreeze._soften.values import (
    Perturbed,
    Rounded,
    Value,
    Values,
    are_shared,
    deferred,
    is_float,
    is_perturbed,
)
from treefreeze._types import Operands


class _Enclosed:
    """Runs bodies in a trace of their own, which only arrays can leave.

    Args:
        softener: That of the enclosing equation.
        averages: Whether a rounded float leaves as its mean.
    """

    def __init__(self, softener: Softener, averages: bool = False) -> None:
        self._softener, self._averages = softener, averages
        self._perturbed: set[int] = set()
        self._rounded: set[int] = set()

    def __call__(self, body: ClosedJaxpr, operands: Sequence[Value]) -> Operands:
        inner, arrays = self._softener.inner(), []
        for i, x in enumerate(inner.run(body, operands)):
            if isinstance(x, Rounded) and self._averages and is_float(x):
                x = Perturbed(inner.mean(x))
            if isinstance(x, Perturbed | Rounded):
                (self._rounded if isinstance(x, Rounded) else self._perturbed).add(i)
            arrays.append(inner.hard(x))
        return arrays

    def values(
        self, arrays: Operands, in_place: Callable[[], Values], all_rounded: bool = False
    ) -> Values:
        """The results. The rounded ones come from running the bodies again `in_place`."""
        values: Values = [Perturbed(x) if i in self._perturbed else x for i, x in enumerate(arrays)]
        if not (rounded := range(len(arrays)) if all_rounded else self._rounded):
            return values
        bodies = map(silence_jaxpr, sub_jaxprs(self._softener.path[-1]))
        if not all(is_repeatable(eqn) for body in bodies for eqn in body.eqns):
            self._softener.report("has a side effect, so it stays hard")
            return values
        return [x if i in rounded else values[i] for i, x in enumerate(in_place())]


@softens("cond")
def _cond(softener: Softener, eqn: JaxprEqn, index: Value, *operands: Value) -> Values:
    is_rounded = isinstance(index, Rounded)
    if is_rounded and are_shared(operands) and is_repeatable(eqn):
        may_round = any(map(is_perturbed, operands)) and any_nested(
            [eqn], functools.partial(_may_soften, softener)
        )
        if not may_round:
            return softener.defer_call(eqn, [index, *operands])

    def run_branch(i: int, branch: ClosedJaxpr) -> Values:
        if isinstance(index, Rounded):
            like = jax.ShapeDtypeStruct((), jnp.bool_)
            is_taken = softener.mean(deferred(lambda x: x == i, [index], like)) != 0
        else:
            is_taken = jnp.equal(softener.hard(index), i)
        return softener.run(silence_jaxpr(branch), [guarded(x, is_taken) for x in operands])

    def in_place() -> Values:
        cases = zip(*map(run_branch, range(len(branches)), branches), strict=True)
        return [
            softener.settle(deferred(lax.select_n, [index, *own], aval_of(var)))
            for own, var in zip(cases, eqn.outvars, strict=True)
        ]

    enclosed, branches = _Enclosed(softener), sub_jaxprs(eqn)
    arrays = switch(eqn, lambda branch, _: enclosed(branch, operands), softener.hard(index), [])
    return enclosed.values(arrays, in_place, all_rounded=is_rounded)


def _may_soften(softener: Softener, eqn: JaxprEqn) -> bool:
    is_comparison = eqn.primitive.name in primitives.COMPARISONS and softener.threshold is not None
    return bool(is_comparison or rounding_of(eqn) or eqn.params.get("name") == "searchsorted")


@softens("remat2")
def _checkpoint(softener: Softener, eqn: JaxprEqn, *operands: Value) -> Values:
    enclosed, [body] = _Enclosed(softener), sub_jaxprs(eqn)
    options: Any = {"policy": params_of(eqn).get("policy"), "prevent_cse": prevents_cse(eqn)}
    arrays = jax.checkpoint(lambda: enclosed(body, operands), **options)()
    return enclosed.values(arrays, lambda: softener.run(silence_jaxpr(body), operands))


@softens(*primitives.CUSTOM_JVPS, *primitives.CUSTOM_VJPS, "custom_linear_solve", "shard_map")
def _custom(softener: Softener, eqn: JaxprEqn, *operands: Value) -> Values | None:
    if not is_repair(eqn):
        if any(map(is_perturbed, operands)) and any_nested([eqn], lambda x: bool(rounding_of(x))):
            softener.report("has roundings inside that stay hard")
        return None
    enclosed, [body] = _Enclosed(softener, averages=True), sub_jaxprs(eqn)
    program = trace_closure(lambda: enclosed(body, operands))
    arrays = run_repaired(*program, repaired_outputs(eqn), takes_subgradients(eqn))
    return enclosed.values(arrays, lambda: softener.run(silence_jaxpr(body), operands))
