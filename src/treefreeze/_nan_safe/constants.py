"""The elements that do not change when the differentiated inputs do.

They come from *independent* values, which do not depend on those inputs in any way. A product with
an independent zero is constant, and so is what is computed only from constants. A zero that `sign`
or a comparison made from an input is not independent: `sign(x) * sqrt(x * x)` has derivative 1.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from treefreeze._compat import primitive_name
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import Atom, is_inexact
from treefreeze._jaxpr.derivatives import with_jvp
from treefreeze._nan_safe.hazards import Hazard
from treefreeze._nan_safe.masks import (
    ALL,
    Mask,
    by_lane,
    complement,
    intersection,
    is_partial,
    reshaped_for,
    route,
    union,
)
from treefreeze._nan_safe.probe import Context, NoRule, Probe
from treefreeze._tree.leaves import is_traced
from treefreeze._types import Operand, Operands

_FOLLOWED = (
    (primitives.ELEMENTWISE - {"xor"})
    | primitives.ROUTING
    | {"dot_general", "reduce_max", "reduce_min"}
)
# For a primitive that holds a program, the function that finds its results' constant elements.
THROUGH_BODY: dict[str, Callable[[JaxprEqn, Probe], Sequence[Mask]]] = {}


def undifferentiated(value: Operand) -> Mask:
    """Whether no derivative, not even an outer one yet to be taken, is with respect to `value`."""
    if not is_traced(value) or not jnp.issubdtype(value.dtype, jnp.inexact):
        return ALL

    def rule(args: Operands, tangents: Operands, _: None) -> tuple[list[Any], list[None]]:
        return ask(args) if tangents[0] is None else [jnp.array(False)], [None]

    ask = functools.partial(with_jvp, lambda _: [jnp.array(True)], rule, name="undifferentiated")
    return jnp.asarray(ask([value])[0])


def constant_mask(probe: Probe, atom: Atom) -> Mask:
    """The constant elements of `atom`."""
    known = probe.constants

    def is_open(var: Atom) -> bool:
        name = primitive_name(maker) if (maker := probe.maker(var)) else None
        followed = name in _FOLLOWED or (
            name in THROUGH_BODY and probe.hazards.has(var, Hazard.INFINITE)
        )
        return (
            followed
            and var not in known
            and (probe.perturbed([var])[0] or probe.independent(var) is None)
        )

    for eqn in probe.ancestors([atom], is_open):
        known.update(dict.fromkeys(eqn.outvars))
        with contextlib.suppress(NoRule), eqn.ctx.manager:
            known.update(
                zip(eqn.outvars, map(reshaped_for, _push(eqn, probe), eqn.outvars), strict=True)
            )
    return (
        known[atom]
        if isinstance(atom, Var) and atom in known
        else reshaped_for(probe.independent(atom), atom)
    )


def constant_results(probe: Probe) -> list[Mask]:
    return [constant_mask(probe, x) if is_inexact(x) else None for x in probe.jaxpr.outvars]


def with_constants(context: Context, eqn: JaxprEqn, probe: Probe) -> Context:
    """A body's context, with the constant elements of the inputs where those may prevent a NaN.

    The inputs are the equation's last operands.
    """
    wanted = Hazard.INFINITE if probe.hazards.makes_infinities(eqn) else Hazard.POLE
    atoms = eqn.invars[len(eqn.invars) - len(context.hazards) :]
    constant = [
        constant_mask(probe, atom) if wanted in hazard and is_inexact(atom) else None
        for atom, hazard in zip(atoms, context.hazards, strict=True)
    ]
    return dataclasses.replace(context, constant=constant)


def constant_zero(probe: Probe, atom: Atom) -> Mask:
    if (number := probe.signs.number(atom)) is not None:
        return ALL if number == 0 else None
    mask = constant_mask(probe, atom)
    return None if mask is None else intersection(mask, probe[atom] == 0)


def constant_elements(eqn: JaxprEqn, probe: Probe) -> Mask:
    """The constant elements of an elementwise result, if knowing them may prevent a NaN.

    Only finite ones count. `x + inf` keeps JAX's derivative, and `x / 0` still has none.
    """
    name, hazards, (result,) = eqn.primitive.name, probe.hazards, eqn.outvars
    if name == "mul" and probe.is_tangent(result):  # It is a term in a custom rule.
        factors = [atom for atom in eqn.invars if probe.knows(atom)]
        return constant_zero(probe, factors[0]) if factors else None
    if not probe.perturbed([result])[0] or not probe.knows(result):
        return None
    mask, cusp = None, name in primitives.CUSPS and hazards.is_singular(eqn)
    pole = any(hazards.has(atom, Hazard.POLE) for atom in eqn.invars)
    if cusp or pole or _inverts_infinity(eqn, probe):
        mask = constant_mask(probe, result)
    elif name in ("mul", "div"):
        for atom, other in [eqn.invars, eqn.invars[::-1]][: 2 if name == "mul" else 1]:
            if hazards.has(other, Hazard.SINGULAR):
                mask = union(mask, constant_zero(probe, atom))
    return _where(mask, lambda: jnp.isfinite(probe[result]))


def _inverts_infinity(eqn: JaxprEqn, probe: Probe) -> bool:
    """Whether it may divide by a sum with a constant infinity, as in `1 / (r + diag(inf))`."""
    name, divisor = eqn.primitive.name, eqn.invars[-1]
    divides = name in ("div", "integer_pow", "rsqrt") and probe.hazards.is_singular(eqn)
    return divides and probe.perturbed([divisor])[0] and probe.hazards.has(divisor, Hazard.INFINITE)


def _push(eqn: JaxprEqn, probe: Probe) -> Sequence[Mask]:
    name, atoms, result = primitive_name(eqn), eqn.invars, eqn.outvars[0]
    if name in THROUGH_BODY:
        return THROUGH_BODY[name](eqn, probe)
    masks = [constant_mask(probe, atom) for atom in atoms]
    if all(mask is None for mask in masks):
        raise NoRule
    if name == "select_n":
        # An infinity is far from any other case, so it is constant on the branch taken.
        infinite = [_constant_infinity(probe, atom) for atom in atoms[1:]]
        if any(mask is not None for mask in infinite):
            return [union(*routed(eqn, probe, masks), *route(eqn, [probe[atoms[0]], *infinite]))]
    if name in primitives.ROUTING:
        return routed(eqn, probe, masks)
    if name in ("reduce_max", "reduce_min"):
        return [jnp.all(mask, eqn.params["axes"]) if is_partial(mask) else mask for mask in masks]
    if name == "dot_general":
        both = intersection(*(by_lane(eqn, side, masks[side]) for side in (0, 1)))
        zeros = [constant_zero(probe, atom) for atom in atoms]
        zero = union(*(by_lane(eqn, side, zeros[side]) for side in (0, 1)))
        if any(Hazard.EXPONENTIAL | Hazard.INFINITE in probe.hazards.of(atom) for atom in atoms):
            # Each term has a zero. That takes another product, which a layer would not repay.
            zero = ~route(eqn, list(map(complement, zeros)))[0]
        return [union(both, _where(zero, lambda: probe[result] == 0))]

    found = functools.reduce(intersection, masks)
    if name in ("add", "sub"):
        infinite = union(*(_constant_infinity(probe, atom) for atom in atoms))
        found = union(found, _where(infinite, lambda: jnp.isinf(probe[result])))
    if name == "pow":
        found = union(found, constant_zero(probe, atoms[1]))
    # A constant zero or infinity decides the result, so long as the other operand keeps its sign.
    for atom, other in [atoms, atoms[::-1]][: {"mul": 2, "div": 2, "pow": 1}.get(name, 0)]:
        # A layer may hide an infinity, as in the standardised edge `(inf - x @ w) / scale`.
        hints = Hazard.INFINITE | (Hazard.LAYER if name == "div" else Hazard.NONE)
        extreme = union(constant_zero(probe, atom), _constant_infinity(probe, atom, hints))
        if extreme is not None:
            regular = jnp.isfinite(probe[other]) & (probe[other] != 0) & ~jnp.isnan(probe[result])
            found = union(found, intersection(extreme, regular | (probe[result] == 0)))
    return [found]


def routed(eqn: JaxprEqn, probe: Probe, masks: list[Mask]) -> list[Mask]:
    """Masks of the result elements that come only from marked ones, at constant indices."""
    pairs = list(zip(eqn.invars, masks, strict=True))
    # A `where` chooses element by element. Other indices count only if all are independent.
    choice = (
        functools.partial(constant_mask, probe)
        if eqn.primitive.name == "select_n"
        else probe.independent
    )
    indices = functools.reduce(
        intersection, [choice(x) for x, _ in pairs if not is_inexact(x)], ALL
    )
    if indices is None or all(mask is None for atom, mask in pairs if is_inexact(atom)):
        return [None] * len(eqn.outvars)
    operands = [complement(mask) if is_inexact(atom) else probe[atom] for atom, mask in pairs]
    return [intersection(~others, indices) for others in route(eqn, operands)]


def _constant_infinity(probe: Probe, atom: Atom, hints: Hazard = Hazard.INFINITE) -> Mask:
    if not probe.hazards.has(atom, hints):
        return None
    return _where(constant_mask(probe, atom), lambda: jnp.isinf(probe[atom]))


def _where(mask: Mask, condition: Callable[[], Operand]) -> Mask:
    return None if mask is None else intersection(mask, condition())
