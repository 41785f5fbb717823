"""Follow masks through the backward function of a `custom_vjp`.

That function need not be linear (it may clip its cotangents, or add to them), so masks cannot be
pulled through its transpose. They go forward instead, as each value's *support*: the elements that
are not certain to be zero when the cotangents of discarded elements are.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from treefreeze._jaxprs import operations
from treefreeze._jaxprs.derivatives import chosen, vjp
from treefreeze._jaxprs.repair.masks import (
    ALL,
    Mask,
    dense,
    fit,
    indicator,
    intersection,
    is_partial,
    union,
    zeros,
)
from treefreeze._jaxprs.repair.probe import NoRule, Probe
from treefreeze._jaxprs.walk import Atom, ClosedJaxpr, bind, evaluate, is_inexact

_KEEP_ZERO = operations.LINEAR | {"abs", "sign", "square", "tanh"}
_LINEAR_IN_EACH = operations.ROUTING | operations.CONTRACTIONS


def supports(closed: ClosedJaxpr, known: Sequence[Any], seeds: Sequence[Mask]) -> list[Mask]:
    """The supports of the outputs of a program whose last inputs, cotangents, have `seeds`."""
    probe, support = _analyse(closed, known, seeds)
    return [support(atom) for atom in probe.jaxpr.outvars]


def run_backward(
    closed: ClosedJaxpr, known: Sequence[Any], cotangents: Sequence[Any], seeds: Sequence[Mask]
) -> list[Any]:
    """Run such a program, holding each product at zero outside its support."""
    probe, support = _analyse(closed, known, seeds)

    def step(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name in operations.CONTRACTIONS:
            operands = _without_idle_lanes(eqn, operands, [support(atom) for atom in eqn.invars])
        results = bind(eqn, operands)
        if name in ("div", "mul") and (mask := support(eqn.outvars[0])) is not ALL:
            return [jnp.where(dense(mask, eqn.outvars[0]), results[0], zeros(eqn.outvars[0]))]
        return results

    outputs = evaluate(probe.closed, [*known, *cotangents], step)
    pairs = zip(outputs, probe.jaxpr.outvars, strict=True)
    return [None if support(atom) is None else output for output, atom in pairs]


def _analyse(
    closed: ClosedJaxpr, known: Sequence[Any], seeds: Sequence[Mask]
) -> tuple[Probe, Callable[[Atom], Mask]]:
    args = [*known, *[None] * len(seeds)]
    probe = Probe(closed, args, [False] * len(args))
    found: dict[Var, Mask] = dict(zip(probe.jaxpr.invars[len(known) :], seeds, strict=True))

    def support(atom: Atom) -> Mask:
        if isinstance(atom, Literal):
            return ALL if np.any(atom.val) else None
        return found.get(atom, ALL)

    for eqn in probe.jaxpr.eqns:
        try:
            masks = _push(eqn, probe, [support(atom) for atom in eqn.invars])
        except NoRule:
            continue
        found.update((var, fit(mask, var)) for var, mask in zip(eqn.outvars, masks, strict=True))
    return probe, support


def _push(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> list[Mask]:
    name = eqn.primitive.name
    floats = [mask for mask, atom in zip(masks, eqn.invars, strict=True) if is_inexact(atom)]
    if name in _KEEP_ZERO:
        return [functools.reduce(union, masks)]
    if all(mask is ALL for mask in floats):
        raise NoRule
    if name == "select_n" and not probe.knows(eqn.invars[0]):
        return [functools.reduce(union, floats)]
    if name == "mul":
        return [intersection(*masks)]
    if name == "div":
        return masks[:1]
    if name in operations.EXTREMA:
        # A bound leaves a zero alone unless zero is on the wrong side of it.
        varying = [probe.is_tangent(atom) for atom in eqn.invars]
        operands = [zeros(x) if v else probe[x] for x, v in zip(eqn.invars, varying, strict=True)]
        return [functools.reduce(union, chosen(masks, varying), bind(eqn, operands)[0] != 0)]
    if name in operations.IDENTITIES:
        return masks
    if name in operations.REARRANGEMENTS and all(mask is None for mask in floats):
        return [None] * len(eqn.outvars)
    if name in _LINEAR_IN_EACH and name != "scatter-sub" and any(map(is_inexact, eqn.outvars)):
        operands = [
            indicator(mask, atom) if is_inexact(atom) else probe[atom]
            for mask, atom in zip(masks, eqn.invars, strict=True)
        ]
        return [result != 0 for result in bind(eqn, operands)]
    raise NoRule


def _without_idle_lanes(eqn: JaxprEqn, operands: list[Any], masks: list[Mask]) -> list[Any]:
    """Zero the elements of each operand of a contraction that meet only zeros of the other."""
    if not any(map(is_partial, masks)) or not all(map(is_inexact, eqn.invars)):
        return operands
    indicators = [indicator(mask, atom) for mask, atom in zip(masks, eqn.invars, strict=True)]
    (partners,) = vjp(eqn, indicators, [True, True])[1]([indicator(ALL, eqn.outvars[0])])
    return [
        jnp.where(n != 0, x, jnp.zeros_like(x)) for n, x in zip(partners, operands, strict=True)
    ]
