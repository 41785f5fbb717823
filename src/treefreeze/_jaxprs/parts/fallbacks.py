"""Explain why a gradient is computed whole, although only a part of it was asked for."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from treefreeze._jaxprs import operations
from treefreeze._jaxprs.parts.plan import RULES, Plan, Step
from treefreeze._jaxprs.source import locate
from treefreeze._jaxprs.walk import (
    PLAIN_CALLS,
    Atom,
    ClosedJaxpr,
    atom_shape,
    is_inexact,
    sub_jaxprs,
)
from treefreeze._trees.leaves import size_of

# These make a gradient out of other things, which may well be needed whole.
_SOURCES = operations.CONTRACTIONS | {"broadcast_in_dim", "reduce_sum"}


class Fallbacks:
    """Follows a plan back from a gradient, through the values that are still that gradient."""

    def __init__(self, plan: Plan, outer: Sequence[JaxprEqn] = ()) -> None:
        self._plan, self._outer = plan, outer
        self._makers = {var: (eqn, step) for eqn, step in plan.steps for var in eqn.outvars}
        self._greedy_readers = {
            atom: eqn
            for eqn, step in plan.steps
            for atom, need in zip(eqn.invars, step.needs, strict=True)
            if isinstance(atom, Var) and need and need.is_whole
        }

    def reason(self, result: int) -> str | None:
        """Why this result of the plan took a whole gradient, if it did."""
        return next(self._search(result), None)

    def _search(self, result: int) -> Generator[str, None, list[int]]:
        """Yield reasons. Return the inputs that the gradient comes from, counted from the end."""
        jaxpr, wanted = self._plan.closed.jaxpr, self._plan.wanted[result]
        pending: list[Atom] = [jaxpr.outvars[result]] if wanted and not wanted.is_whole else []
        seen: set[Var] = set()
        while pending:
            var = pending.pop()
            if not isinstance(var, Var) or var in seen:
                continue
            seen.add(var)
            if not self._is_gradient(var):
                continue
            eqn, step = self._makers[var]
            position = eqn.outvars.index(var)
            given: Any = step.gives[position]
            if not given.is_whole:
                pending += yield from self._sources(eqn, step, position)
            elif not self._is_wanted_piece(var, jaxpr.outvars[result]):
                yield self._explain(var, eqn)
        return [i for i, var in enumerate(jaxpr.invars, -len(jaxpr.invars)) if var in seen]

    def _sources(self, eqn: JaxprEqn, step: Step, result: int) -> Generator[str, None, list[Atom]]:
        positions = []
        for body in step.bodies:
            inner = Fallbacks(body, self._path(eqn))
            for position in (yield from inner._search(result)):
                positions.append(position)
                # The body cannot tell whether an input that it reads whole is a gradient.
                var, operand = body.closed.jaxpr.invars[position], eqn.invars[position]
                if var in inner._greedy_readers and self._is_gradient(operand):
                    yield inner._explain(var, eqn)
        if eqn.primitive.name.startswith("scatter") or eqn.primitive.name == "dynamic_update_slice":
            positions = [0]
        elif not step.bodies and eqn.primitive.name not in _SOURCES:
            positions = range(len(eqn.invars))
        return [eqn.invars[i] for i in positions if (need := step.needs[i]) and not need.is_whole]

    def _is_wanted_piece(self, var: Var, gradient: Atom) -> bool:
        """Whether a whole value is just a piece of the gradient, all of which is selected."""
        need: Any = self._plan.needs[var]
        is_piece = size_of(atom_shape(var)) < size_of(atom_shape(gradient))
        return is_piece and need.is_whole and var not in self._greedy_readers

    def _is_gradient(self, atom: Atom) -> bool:
        """Whether the backward pass makes this value, and it is neither a fill nor recomputed."""
        if not isinstance(atom, Var) or atom not in self._makers or not is_inexact(atom):
            return False
        eqn, _ = self._makers[atom]
        if eqn.primitive.name == "broadcast_in_dim" and size_of(atom_shape(eqn.invars[0])) == 1:
            return False
        scope = str(eqn.source_info.name_stack)
        return "rematted_computation" not in scope and (bool(self._outer) or "transpose(" in scope)

    def _explain(self, var: Var, maker: JaxprEqn) -> str:
        need: Any = self._plan.needs[var]
        if var in self._greedy_readers:
            return f"{self._name(self._greedy_readers[var])} reads all of it"
        if need.is_whole:
            return f"{self._name(maker)} is needed whole for another gradient"
        if maker.primitive.name in RULES:
            return f"{self._name(maker)} cannot compute this part alone"
        return f"{self._name(maker)} is always computed whole"

    def _name(self, eqn: JaxprEqn) -> str:
        place = locate(self._path(eqn))
        caller = f"{place.inside} at " if place.inside else ""
        line = f"{place.file}:{place.line}" if place.file else "an unknown line"
        return f"`{eqn.primitive.name}`, in the gradient of {caller}{line},"

    def _path(self, eqn: JaxprEqn) -> list[JaxprEqn]:
        """An equation of the plan, after the loops and the inlined calls that enclose it."""
        pairs = zip(self._plan.closed.jaxpr.eqns, _call_paths(self._plan.original), strict=True)
        return [*self._outer, *next(path for inlined, path in pairs if inlined is eqn)]


def _call_paths(closed: ClosedJaxpr) -> Iterator[list[JaxprEqn]]:
    for eqn in closed.jaxpr.eqns:
        if eqn.primitive.name in PLAIN_CALLS:
            yield from ([eqn, *path] for path in _call_paths(sub_jaxprs(eqn)[0]))
        else:
            yield [eqn]
