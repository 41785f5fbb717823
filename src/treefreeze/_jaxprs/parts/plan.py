"""Work out which part of each variable is needed, and then compute just that."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal, Var
from jax.sharding import NamedSharding

from treefreeze._jaxprs.effects import has_side_effects
from treefreeze._jaxprs.parts.part import Held, Part, join
from treefreeze._jaxprs.walk import (
    Atom,
    ClosedJaxpr,
    atom_shape,
    bind,
    inline_calls,
    is_plain_array,
    source_of,
)

# For each of some variables, the part that is needed, or `None` if nothing is.
Needs = Sequence[Part | None]


@dataclasses.dataclass(frozen=True)
class Step:
    """How to compute parts of an equation's results.

    Attributes:
        needs: What it reads of each operand.
        gives: What it computes of each result: at least what was asked for.
        run: From the operands, each a `Held` that covers its need, to the packed results.
        bodies: The plans for the equation's sub-jaxprs.
    """

    needs: Needs
    gives: Needs
    run: Callable[[list[Any]], Sequence[Any]]
    bodies: Sequence["Plan"] = ()


# A rule is called with an equation and what is needed of each result. It returns `None` to decline.
RULES: dict[str, Callable[..., Step | None]] = {}


def rule(*primitives: str) -> Callable[[Any], Any]:
    """Register a rule for the primitives of these names."""

    def register(function: Any) -> Any:
        for name in primitives:
            RULES[name] = function
        return function

    return register


def packed_step(needs: Needs, gives: Part, run: Callable[..., Any]) -> Step | None:
    """A step with one result, `run(*operands)`, where each operand is packed as `needs` says."""
    if gives.is_whole:
        return None
    return Step(needs, [gives], lambda operands: [run(*take_all(operands, needs))])


def same_operation(eqn: JaxprEqn, needs: Needs, gives: Part, **changes: Any) -> Step | None:
    """A step that applies the equation itself to packed operands, with `changes` to parameters."""
    return packed_step(needs, gives, lambda *operands: rebind(eqn, operands, gives, **changes))


def rebind(eqn: JaxprEqn, operands: Sequence[Any], gives: Part, **changes: Any) -> Any:
    """Apply an equation that has one result to operands from which it will make `gives`."""
    shardings = {
        name: gives.sharding(value)
        for name, value in eqn.params.items()
        if isinstance(value, NamedSharding) and name not in changes
    }
    return bind(eqn, operands, **shardings, **changes)[0]


def take_all(values: Sequence[Any], needs: Needs) -> list[Any]:
    pairs = zip(values, needs, strict=True)
    return [None if need is None else held.take(need) for held, need in pairs]


def whole(atom: Atom) -> Part:
    return Part(atom_shape(atom))


class Plan:
    """The steps that compute the `wanted` parts of the results of a jaxpr.

    Each variable is computed once, in the smallest part that serves all of its readers.
    """

    def __init__(self, closed: ClosedJaxpr, wanted: Needs) -> None:
        self.original, self.wanted = closed, wanted
        self.closed = closed = inline_calls(closed)
        self.needs: dict[Var, Part | None] = {}
        self.steps: list[tuple[JaxprEqn, Step]] = []
        self._require(closed.jaxpr.outvars, wanted)
        for eqn in reversed(closed.jaxpr.eqns):
            parts = [self.needs.get(var) for var in eqn.outvars]
            if any(parts) or has_side_effects(eqn):
                step = _partial_step(eqn, parts) or _whole_step(eqn)
                self._require(eqn.invars, step.needs)
                self.steps.append((eqn, step))
        self.steps.reverse()
        self.inputs = [self.needs.get(var) for var in closed.jaxpr.invars]

    def _require(self, atoms: Sequence[Atom], needs: Needs) -> None:
        for atom, need in zip(atoms, needs, strict=True):
            if isinstance(atom, Var):
                self.needs[atom] = join([self.needs.get(atom), need])

    def run(self, inputs: Sequence[Held | None]) -> list[Any]:
        """For each wanted result, a `Held` that covers it."""
        jaxpr = self.closed.jaxpr
        env = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, self.closed.consts, strict=True):
            env[var] = Held(value, whole(var))

        def read(atom: Atom) -> Held | None:
            return Held(atom.val, whole(atom)) if isinstance(atom, Literal) else env.get(atom)

        for eqn, step in self.steps:
            with source_of(eqn), eqn.ctx.manager:
                results = step.run([read(atom) for atom in eqn.invars])
            for var, value, part in zip(eqn.outvars, results, step.gives, strict=True):
                env[var] = part and Held(value, part)
        return [read(atom) for atom in jaxpr.outvars]

    def packed_results(self, inputs: Sequence[Held | None]) -> list[Any]:
        """Exactly the wanted parts of the results."""
        return take_all(self.run(inputs), self.wanted)


def _partial_step(eqn: JaxprEqn, parts: Needs) -> Step | None:
    if eqn.primitive.name not in RULES or all(part and part.is_whole for part in parts):
        return None
    if not all(map(_is_ordinary, [*eqn.invars, *eqn.outvars])):
        return None
    return RULES[eqn.primitive.name](eqn, *parts)


def _whole_step(eqn: JaxprEqn) -> Step:
    needs, gives = list(map(whole, eqn.invars)), list(map(whole, eqn.outvars))
    return Step(needs, gives, lambda operands: bind(eqn, take_all(operands, needs)))


def _is_ordinary(atom: Atom) -> bool:
    """False for references, empty arrays, offloaded arrays and sums that are yet to be reduced."""
    aval: Any = atom.aval
    if not is_plain_array(atom) or aval.memory_space != jax.memory.Space.Device:
        return False
    spec = aval.sharding.spec
    return 0 not in aval.shape and not (spec.unreduced or spec.reduced)
