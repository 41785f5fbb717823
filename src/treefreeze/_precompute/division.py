"""Dividing a program into the equations that can run early, and those that must wait.

A variable is *live* if it depends on what changes from step to step, or on a side effect.
"""

from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from treefreeze._combined.control import checkpoint_like, forwarded_operands
from treefreeze._compat import ClosedJaxpr, primitive_name
from treefreeze._jaxpr.atoms import Atom, is_among
from treefreeze._jaxpr.dataflow import LazyRun, reads
from treefreeze._jaxpr.derivatives import chosen, substituted
from treefreeze._jaxpr.primitives import CUSTOM_CALLS, PLAIN_CALLS
from treefreeze._jaxpr.walk import (
    bind,
    evaluate,
    has_side_effects,
    source_of,
    sub_jaxprs,
    trace_closure,
)
from treefreeze._nan_safe.nan_safe import run_repaired
from treefreeze._nan_safe.probe import is_repair, repaired_outputs, takes_subgradients
from treefreeze._types import Operands


class Division:
    """A program, opened up and divided. Its inputs with these `flags` are live.

    Attributes:
        closed: The program, in which no call mixes the two parts if it could be taken apart.
        live: The live variables.
        early: The equations that make none of those.
        late: The others.
        border: The variables that are not live, and that the late part reads or returns.
    """

    def __init__(self, closed: ClosedJaxpr, flags: Sequence[bool]) -> None:
        self.closed = jax.make_jaxpr(lambda args: _opened(closed, args, flags))(closed.in_avals)
        jaxpr = self.closed.jaxpr
        self.live = set(chosen(jaxpr.invars, flags))
        self.early: list[JaxprEqn] = []
        self.late: list[JaxprEqn] = []
        effects = list(filter(has_side_effects, jaxpr.eqns))
        wanted = [*jaxpr.outvars, *(atom for eqn in effects for atom in eqn.invars)]
        graph = LazyRun(self.closed, [None] * len(flags))
        needed = set(map(id, [*effects, *graph.ancestors(wanted, lambda _: True)]))
        for eqn in (eqn for eqn in jaxpr.eqns if id(eqn) in needed):
            is_late = has_side_effects(eqn) or reads(eqn, self.live)
            (self.late if is_late else self.early).append(eqn)
            self.live.update(eqn.outvars if is_late else ())
        read = [*(atom for eqn in self.late for atom in eqn.invars), *jaxpr.outvars]
        self.border = _variables(read, without=self.live)

    def run_early(self, args: Sequence[Any], wanted: Sequence[Atom]) -> list[Any]:
        """The values of some variables that are not live."""
        return LazyRun(self.closed, args).values(wanted)

    def run_late(self, args: Sequence[Any], known: dict[Var, Any]) -> list[Any]:
        """The program's results. It runs the early equations only for what is not `known`."""
        run = LazyRun(self.closed, args)
        run.computed.update(known)
        for eqn in self.late:
            run.run(eqn)
        return run.values(self.closed.jaxpr.outvars)


def _variables(atoms: Iterable[Atom], without: Container[Var]) -> list[Var]:
    return list(dict.fromkeys(x for x in atoms if isinstance(x, Var) and x not in without))


def _opened(closed: ClosedJaxpr, args: Operands, flags: Sequence[bool]) -> Operands:
    """Run a program, with its calls inlined or else emptied of what is not live."""
    live = {id(x): x for x in chosen(args, flags)}  # It holds them, so no `id` is used again.

    def step(eqn: JaxprEqn, operands: Operands) -> Operands:
        name, flags = primitive_name(eqn), [id(x) in live for x in operands]
        is_late, is_wrapper = any(flags) or has_side_effects(eqn), name in {"remat2", *CUSTOM_CALLS}
        if name in PLAIN_CALLS or (is_wrapper and not is_late):
            with source_of(eqn), eqn.ctx.manager:
                return evaluate(sub_jaxprs(eqn)[0], operands, step)
        if name == "remat2" or is_repair(eqn):
            with source_of(eqn), eqn.ctx.manager:
                results, made = _emptied(eqn, operands, flags)
        else:
            results = made = bind(eqn, operands)
        live.update({id(x): x for x in made if is_late})
        unchanged = forwarded_operands(eqn)
        return [operands[unchanged[i]] if i in unchanged else x for i, x in enumerate(results)]

    return evaluate(closed, args, step)


def _emptied(eqn: JaxprEqn, operands: Operands, flags: list[bool]) -> tuple[Operands, Operands]:
    """Run the early part of a `checkpoint` or a `nan_safe` before it.

    Returns:
        Its results, and those of them that are live.
    """
    body = Division(sub_jaxprs(eqn)[0], flags)
    known = dict(zip(body.border, body.run_early(operands, body.border), strict=True))
    outputs = body.closed.jaxpr.outvars
    are_live = [is_among(atom, body.live) for atom in outputs]
    closed, args = trace_closure(lambda: chosen(body.run_late(operands, known), are_live))
    if is_repair(eqn):
        count = sum(are_live[: repaired_outputs(eqn)])
        made = run_repaired(closed, args, count, takes_subgradients(eqn))
    else:
        made = checkpoint_like(eqn, closed, args)
    early = [known.get(atom) if isinstance(atom, Var) else atom.val for atom in outputs]
    return substituted(early, are_live, made), made
