"""The values inside a program, computed only when a rule asks for them."""

from collections.abc import Callable, Iterable, Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Var

from treefreeze._jaxpr.derivatives import chosen
from treefreeze._jaxpr.primitives import BARRIERS, PLAIN_CALLS
from treefreeze._jaxpr.walk import Atom, ClosedJaxpr, is_inexact, sub_jaxprs, while_layout


def moving_variables(jaxpr: Jaxpr, moving: Sequence[bool]) -> set[Var]:
    """The variables that may have a derivative with respect to the flagged inputs."""
    found = {var for var, flag in zip(jaxpr.invars, moving, strict=True) if flag}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name not in BARRIERS and _reads(eqn.invars, found):
            found.update(filter(is_inexact, eqn.outvars))
    return found


def dependents(jaxpr: Jaxpr, flags: Sequence[bool]) -> set[Var]:
    """The variables that depend in any way on the flagged inputs."""
    return _dependents(jaxpr, chosen(jaxpr.invars, flags))


def _dependents(jaxpr: Jaxpr, sources: Iterable[Var]) -> set[Var]:
    found = set(sources)
    for eqn in jaxpr.eqns if found else ():
        if _reads(eqn.invars, found):
            found.update(eqn.outvars)
    return found


def _reads(atoms: Sequence[Atom], variables: set[Var]) -> bool:
    return any(isinstance(atom, Var) and atom in variables for atom in atoms)


def carried(
    body: ClosedJaxpr, carry: range, flags: Sequence[bool], reach: Callable[..., set[Var]]
) -> list[bool]:
    """Flags on a loop body's inputs, once the carry has picked them up from all earlier steps."""
    flags, before = list(flags), None
    while flags != before:
        reached, before = reach(body.jaxpr, flags), list(flags)
        for i, atom in zip(carry, body.jaxpr.outvars, strict=False):
            flags[i] |= isinstance(atom, Var) and atom in reached
    return flags


def reads_into_condition(eqn: JaxprEqn) -> list[bool]:
    """The floats in a `while`'s carry on which the number of its steps may depend."""
    condition, body, counts = while_layout(eqn)
    flags, before = _inputs_behind(condition.jaxpr, [True])[counts[0] :], None
    while flags != before:
        earlier = _inputs_behind(body.jaxpr, flags)[counts[1] :]
        flags, before = [now or then for now, then in zip(flags, earlier, strict=True)], flags
    return [flag and is_inexact(var) for flag, var in zip(flags, eqn.outvars, strict=True)]


def _inputs_behind(jaxpr: Jaxpr, outputs: Sequence[bool]) -> list[bool]:
    needed = {atom for atom in chosen(jaxpr.outvars, outputs) if isinstance(atom, Var)}
    for eqn in reversed(jaxpr.eqns):
        wanted = [var in needed for var in eqn.outvars]
        if any(wanted):
            atoms = eqn.invars
            if eqn.primitive.name in PLAIN_CALLS:
                atoms = chosen(atoms, _inputs_behind(sub_jaxprs(eqn)[0].jaxpr, wanted))
            needed.update(atom for atom in atoms if isinstance(atom, Var))
    return [var in needed for var in jaxpr.invars]
