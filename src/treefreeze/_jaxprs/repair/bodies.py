"""What the body of a loop, branch or checkpoint can know of the program around it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from treefreeze._jaxprs.derivatives import chosen
from treefreeze._jaxprs.repair.hazards import Hazard
from treefreeze._jaxprs.repair.masks import ALL, Mask, intersection
from treefreeze._jaxprs.repair.probe import Probe, Setting, dependents
from treefreeze._jaxprs.walk import PLAIN_CALLS, Atom, ClosedJaxpr, is_inexact, sub_jaxprs


def body_setting(probe: Probe, atoms: Sequence[Atom], continuous: Mask) -> Setting:
    """The setting of a body whose inputs are `atoms`."""
    singular = [probe.hazards.has(atom, Hazard.SINGULAR) for atom in atoms]
    return Setting(list(map(probe.fixed, atoms)), singular, continuous, probe.setting.subgradient)


def loop_setting(
    eqn: JaxprEqn,
    probe: Probe,
    atoms: Sequence[Atom],
    body: ClosedJaxpr,
    carry: range,
    continuous: Mask,
) -> Setting:
    """The setting of a loop's body at any step. Its inputs at the first are `atoms`."""
    setting = body_setting(probe, atoms, continuous)
    fixed, singular = list(setting.fixed), list(setting.singular or [])
    varying = carried(body, carry, [flag is None for flag in fixed], dependents)
    shared = functools.reduce(intersection, [flag for flag in fixed if flag is not None], ALL)
    anywhere = any(singular) or probe.hazards.is_singular(eqn)
    for i in carry:
        fixed[i], singular[i] = None if varying[i] else shared, anywhere
    return dataclasses.replace(setting, fixed=fixed, singular=singular)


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


def while_layout(eqn: JaxprEqn) -> tuple[ClosedJaxpr, ClosedJaxpr, tuple[int, int]]:
    """A `while`'s condition, its body, and how many constants each of them takes."""
    params = eqn.params
    counts = params["cond_nconsts"], params["body_nconsts"]
    return params["cond_jaxpr"], params["body_jaxpr"], counts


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


def switch(eqn: JaxprEqn, visit: Callable[..., Any], index: Any, args: list[Any]) -> Any:
    """A `cond` with `visit(branch, args)` in place of each branch."""
    branches = [functools.partial(visit, branch) for branch in sub_jaxprs(eqn)]
    platforms = eqn.params.get("branches_platforms")
    if platforms is None:
        return jax.lax.switch(index, branches, args)
    pairs = zip(platforms, branches, strict=True)
    by_name = {name: branch for names, branch in pairs for name in names or ["default"]}
    return jax.lax.platform_dependent(args, **by_name)
