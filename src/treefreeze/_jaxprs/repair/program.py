"""Repair the derivatives of a whole program."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from treefreeze._jaxprs.derivatives import borrow_slope, jvp, with_jvp
from treefreeze._jaxprs.effects import has_side_effects
from treefreeze._jaxprs.repair.constants import undifferentiated
from treefreeze._jaxprs.repair.engine import guarded
from treefreeze._jaxprs.repair.marker import marked_name
from treefreeze._jaxprs.repair.masks import ALL, Mask
from treefreeze._jaxprs.repair.probe import Probe, Setting
from treefreeze._jaxprs.walk import ClosedJaxpr, evaluate, is_inexact, is_plain_array
from treefreeze._trees.leaves import is_traced


def run_repaired(
    closed: ClosedJaxpr, args: list[Any], outputs: int, subgradient: bool = False
) -> list[Any]:
    """Run a program, so that its first `outputs` results have repaired derivatives.

    The other results are auxiliary. They keep nothing alive, and have JAX's ordinary derivatives.
    """

    def setting(fixed: list[Mask]) -> Setting:
        return Setting(fixed, [False] * len(fixed), ALL, subgradient)

    arrays = list(map(is_plain_array, closed.jaxpr.invars))
    if any(map(has_side_effects, closed.jaxpr.eqns)) or not all(arrays):
        # A custom derivative cannot hold every kind of effect, so these are guarded at once.
        fixed = [
            undifferentiated(x) if plain else None for x, plain in zip(args, arrays, strict=True)
        ]
        return _guarded(closed, outputs, list(map(is_traced, args)), setting(fixed), args)

    def differentiate(args: list[Any], tangents: list[Any], _: None) -> Any:
        moving = [tangent is not None for tangent in tangents]
        fixed = [
            None if moves else undifferentiated(x) for x, moves in zip(args, moving, strict=True)
        ]
        run = functools.partial(_guarded, closed, outputs, moving, setting(fixed))
        if jax.debug_nans.value or jax.debug_infs.value:
            # A guard drops a NaN once it is made. These flags see only what leaves a `jit`.
            run = jax.jit(jax.checkpoint(run))
        return jvp(run, args, tangents)

    # A call that is never differentiated runs the program as it is.
    name = marked_name(outputs, subgradient)
    return with_jvp(functools.partial(evaluate, closed), differentiate, args, name=name)


def _guarded(
    closed: ClosedJaxpr, outputs: int, moving: Sequence[bool], setting: Setting, args: list[Any]
) -> list[Any]:
    if not any(map(is_inexact, closed.jaxpr.outvars[outputs:])):
        return guarded(closed, args, moving, [ALL] * len(closed.jaxpr.outvars), setting)
    plain = Probe(closed, args, moving, detach=False)
    atoms = plain.jaxpr.outvars
    aside = [
        i >= outputs and is_inexact(atom) and plain.knows(atom) for i, atom in enumerate(atoms)
    ]
    results = guarded(closed, args, moving, [None if flag else ALL for flag in aside], setting)
    return [
        borrow_slope(result, plain[atom]) if flag else result
        for result, atom, flag in zip(results, atoms, aside, strict=True)
    ]
