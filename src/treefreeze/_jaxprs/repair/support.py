"""Follow masks through the backward function of a `custom_vjp`.

That function need not be linear (it may clip its cotangents, or add to them), so masks cannot be
pulled through its transpose. They go forward instead, as each value's *support*: the elements that
are not certain to be zero when the cotangents of discarded elements are.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from treefreeze._jaxprs import operations
from treefreeze._jaxprs.derivatives import chosen, vjp
from treefreeze._jaxprs.repair.masks import (
    ALL,
    Mask,
    fit,
    indicator,
    intersection,
    is_partial,
    route,
    union,
    zeros,
)
from treefreeze._jaxprs.repair.probe import NoRule, Probe
from treefreeze._jaxprs.walk import Atom, ClosedJaxpr, bind, is_inexact

_KEEP_ZERO = operations.LINEAR | {"abs", "sign", "square", "tanh"}
_LINEAR_IN_EACH = operations.ROUTING | operations.CONTRACTIONS


class Supports:
    """The supports of the variables of a program, found equation by equation.

    Args:
        probe: The program.
        cotangents: The variables that depend on a cotangent.
        inputs: The supports of its inputs.
    """

    def __init__(self, probe: Probe, cotangents: set[Var], inputs: Sequence[Mask]) -> None:
        self._probe, self._cotangents = probe, cotangents
        self._found: dict[Var, Mask] = {}
        self.set(probe.jaxpr.invars, inputs)

    def of(self, atoms: Sequence[Atom]) -> list[Mask]:
        return list(map(self._of, atoms))

    def _of(self, atom: Atom) -> Mask:
        if self._probe.signs.number(atom) == 0:
            return None
        return self._found.get(atom, ALL) if isinstance(atom, Var) else ALL

    def set(self, variables: Sequence[Var], masks: Sequence[Mask]) -> None:
        pairs = zip(variables, masks, strict=True)
        self._found.update((var, fit(mask, var)) for var, mask in pairs if is_inexact(var))

    def push(self, eqn: JaxprEqn, masks: list[Mask]) -> None:
        """Find the supports of an equation's results from those of its operands."""
        varying = [isinstance(atom, Var) and atom in self._cotangents for atom in eqn.invars]
        with contextlib.suppress(NoRule), eqn.ctx.manager:
            self.set(eqn.outvars, _push(eqn, self._probe, masks, varying))


def predict_supports(
    closed: ClosedJaxpr, known: Sequence[Any], seeds: Sequence[Mask]
) -> list[Mask]:
    """The supports of the outputs of a program whose last inputs, cotangents, have `seeds`."""
    args = [*known, *[None] * len(seeds)]
    probe = Probe(closed, args, [False] * len(args))
    supports = Supports(probe, probe.tangents, [*[ALL] * len(known), *seeds])
    for eqn in probe.jaxpr.eqns:
        supports.push(eqn, supports.of(eqn.invars))
    return supports.of(probe.jaxpr.outvars)


def _push(eqn: JaxprEqn, probe: Probe, masks: list[Mask], varying: list[bool]) -> list[Mask]:
    name = eqn.primitive.name
    floats = [mask for mask, atom in zip(masks, eqn.invars, strict=True) if is_inexact(atom)]
    if all(mask is ALL for mask in floats) or not any(map(is_inexact, eqn.outvars)):
        raise NoRule
    if name in _KEEP_ZERO:
        return [functools.reduce(union, masks)]
    if name == "select_n" and not probe.knows(eqn.invars[0]):
        return [functools.reduce(union, floats)]
    if name == "mul":
        return [intersection(*masks)]
    if name == "div":
        return masks[:1]
    if name in operations.EXTREMA:
        # A bound leaves a zero alone unless zero is on the wrong side of it.
        operands = [zeros(x) if v else probe[x] for x, v in zip(eqn.invars, varying, strict=True)]
        return [functools.reduce(union, chosen(masks, varying), bind(eqn, operands)[0] != 0)]
    if name in operations.IDENTITIES:
        return masks
    if name in operations.REARRANGEMENTS and all(mask is None for mask in floats):
        return [None] * len(eqn.outvars)
    if name in _LINEAR_IN_EACH:
        pairs = zip(masks, eqn.invars, strict=True)
        return route(eqn, [mask if is_inexact(atom) else probe[atom] for mask, atom in pairs])
    raise NoRule


def without_idle_lanes(eqn: JaxprEqn, operands: list[Any], masks: list[Mask]) -> list[Any]:
    """Zero the elements of each operand of a contraction that meet only zeros of the other."""
    if not any(map(is_partial, masks)) or not all(map(is_inexact, eqn.invars)):
        return operands
    indicators = [indicator(mask, atom) for mask, atom in zip(masks, eqn.invars, strict=True)]
    (partners,) = vjp(eqn, indicators, [True, True])[1]([indicator(ALL, eqn.outvars[0])])
    return [
        jnp.where(n != 0, x, jnp.zeros_like(x)) for n, x in zip(partners, operands, strict=True)
    ]
