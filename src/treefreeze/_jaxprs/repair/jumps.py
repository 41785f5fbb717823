"""Whether a program is at a jump that JAX's derivative does not see.

There a cotangent can be zero at the point and far from zero beside it, as that of the root in
`sign(x) * sqrt(x * x)` is. The switch of a `where` is no such jump: it gives the branch taken.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from treefreeze._jaxprs import operations
from treefreeze._jaxprs.repair.bodies import body_setting, loop_setting
from treefreeze._jaxprs.repair.masks import ALL, Mask, intersection, is_partial, union
from treefreeze._jaxprs.repair.probe import NoRule, Probe
from treefreeze._jaxprs.walk import Atom, is_inexact, scan_layout, split, sub_jaxprs

_STEPS = frozenset({"ceil", "floor", "rem", "round", "sign"})


def continuous(probe: Probe, around: JaxprEqn | None = None, skipped: Sequence[Var] = ()) -> Mask:
    """Whether nothing jumps that reaches the outputs other than through `skipped`.

    The equation `around` answers for its own insides.
    """
    eqns = probe.ancestors(probe.jaxpr.outvars, lambda var: var not in skipped)
    return _all_steady(probe, [eqn for eqn in eqns if eqn is not around])


def continuous_behind(probe: Probe, atoms: Sequence[Atom]) -> Mask:
    """Whether nothing jumps that one step of a backward function makes `atoms` from."""
    eqns = probe.ancestors(atoms, lambda _: True)
    return _all_steady(probe, [eqn for eqn in eqns if not sub_jaxprs(eqn)])


def rounds(eqn: JaxprEqn) -> bool:
    """Whether there is a `sign` or a rounding of floats anywhere in an equation."""
    if eqn.primitive.name in _STEPS:
        return is_inexact(eqn.outvars[0])
    return any(rounds(inner) for body in sub_jaxprs(eqn) for inner in body.jaxpr.eqns)


def _all_steady(probe: Probe, eqns: Sequence[JaxprEqn]) -> Mask:
    found = probe.setting.continuous
    for eqn in eqns:
        if found is not None and can_jump(eqn):
            if eqn not in probe.steady:
                probe.steady[eqn] = _is_steady(eqn, probe)
            found = intersection(found, probe.steady[eqn])
    return found


def can_jump(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    if not any(map(is_inexact, eqn.outvars)):
        return False
    if name in _STEPS or (name == "convert_element_type" and not is_inexact(eqn.invars[0])):
        return True
    return any(can_jump(inner) for body in sub_jaxprs(eqn) for inner in body.jaxpr.eqns)


def _is_steady(eqn: JaxprEqn, probe: Probe) -> Mask:
    """Whether every element of an equation's results stays as it is under a small change."""
    fixed = functools.reduce(intersection, map(probe.fixed, eqn.invars), ALL)
    if fixed is ALL:
        return ALL
    try:
        return union(fixed, _is_off_the_edge(eqn, probe))
    except NoRule:
        return fixed


def _is_off_the_edge(eqn: JaxprEqn, probe: Probe) -> Mask:
    name, atoms = eqn.primitive.name, eqn.invars
    if name in operations.TESTS - {"is_finite"} and is_inexact(atoms[0]):
        return jnp.all(probe[atoms[0]] != probe[atoms[1]])
    if name in ("sign", "rem") and is_inexact(atoms[0]):
        return jnp.all(probe[eqn.outvars[0]] != 0)
    if name in _STEPS | {"convert_element_type"} and is_inexact(atoms[0]):
        return jnp.all(jnp.real(probe[atoms[0]]) % 1 != (0.5 if name == "round" else 0))
    if name in ("cond", "custom_jvp_call", "remat2"):
        atoms = atoms[1:] if name == "cond" else atoms
        known = probe.values(atoms), probe.moving(atoms), body_setting(probe, atoms, ALL)
        steady = [continuous(Probe(body, *known)) for body in sub_jaxprs(eqn)]
        return functools.reduce(intersection, steady)
    if name == "scan":
        return _is_steady_at_every_step(eqn, probe)
    if any(map(is_inexact, atoms)):
        # At a tie, `argmax` and the like take one branch, and so do the choices of a solver.
        return None if rounds(eqn) else ALL
    # Integers and booleans change only where the floats that they were made from cross an edge.
    makers = probe.ancestors(atoms, lambda var: not is_inexact(var))
    edges = [_is_steady(each, probe) for each in makers if any(map(is_inexact, each.invars))]
    return functools.reduce(intersection, edges, ALL)


def _is_steady_at_every_step(eqn: JaxprEqn, probe: Probe) -> Mask:
    (body,), layout = sub_jaxprs(eqn), scan_layout(eqn)
    consts, start, xs = split(probe.values(eqn.invars), *layout)
    setting = loop_setting(eqn, probe, eqn.invars, body, range(layout[0], sum(layout)), ALL)

    def step(carry: list[Any], x: list[Any]) -> Any:
        inner = Probe(body, [*consts, *carry, *x], [False] * len(eqn.invars), setting)
        return inner.values(inner.jaxpr.outvars[: len(carry)]), continuous(inner)

    steady = jax.lax.scan(step, start, xs, eqn.params["length"], eqn.params["reverse"])[1]
    return steady.all() if is_partial(steady) else steady
