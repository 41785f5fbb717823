"""Tracing a function once, to run parts of it several times, or on arrays joined into vectors."""

import collections
import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from treefreeze._compat import ClosedJaxpr
from treefreeze._jaxpr.atoms import Atom, atom_shape
from treefreeze._jaxpr.dataflow import LazyRun, dependents
from treefreeze._jaxpr.primitives import CONTRACTIONS, ELEMENTWISE
from treefreeze._jaxpr.walk import any_nested, bind, has_side_effects, inline_calls, read
from treefreeze._types import Operand, Operands

_DEEPEST = 100  # operations in a row, to stay within Python's limit on recursion
_DEEPEST_SCALAR = 6

Shapes = tuple[tuple[int, ...], ...]


class Joiner(LazyRun):
    """Runs the same elementwise work on many small arrays as one operation on their concatenation.

    Args:
        closed: The jaxpr, with no nested calls.
        args: Its arguments.
        vectors: By the positions of some arguments, a vector in which they already lie end to end.
    """

    def __init__(
        self,
        closed: ClosedJaxpr,
        args: Sequence[Operand],
        vectors: Mapping[tuple[int, ...], Operand],
    ) -> None:
        super().__init__(closed, args)
        self._vectors = {}
        for positions, vector in vectors.items():
            atoms = [self.jaxpr.invars[position] for position in positions]
            self._vectors[_key(atoms, tuple(map(atom_shape, atoms)))] = vector
        for eqn in filter(has_side_effects, closed.eqns):
            self.run(eqn)

    def result(self, position: int) -> Any:
        return self[self.jaxpr.outvars[position]]

    def joined(self, positions: Sequence[int]) -> Operand:
        """These results, end to end in one vector."""
        atoms = [self.jaxpr.outvars[position] for position in positions]
        return self._join(atoms, tuple(map(atom_shape, atoms)), _DEEPEST)

    def _join(self, atoms: Sequence[Atom], shapes: Shapes, depth: int) -> Operand:
        """The atoms, each broadcast to its shape, end to end."""
        atoms = list(map(self._before_broadcast, atoms))
        key = _key(atoms, shapes)
        if key not in self._vectors:
            self._vectors[key] = self._build(atoms, shapes, depth)
        return self._vectors[key]

    def _build(self, atoms: Sequence[Atom], shapes: Shapes, depth: int) -> Operand:
        if self._are_one_scalar(atoms, _DEEPEST_SCALAR):
            return jnp.broadcast_to(self[atoms[0]], sum(map(math.prod, shapes)))
        eqns = self._like_makers(atoms) if depth and tuple(map(atom_shape, atoms)) == shapes else []
        if eqns and all(_keeps_shape(eqn) for eqn in eqns):
            columns = zip(*(eqn.invars for eqn in eqns), strict=True)
            return bind(eqns[0], [self._join(column, shapes, depth - 1) for column in columns])[0]
        pairs = zip(atoms, shapes, strict=True)
        return jnp.concatenate([jnp.broadcast_to(self[x], s).ravel() for x, s in pairs])

    def _are_one_scalar(self, atoms: Sequence[Atom], depth: int) -> bool:
        """Whether all are one scalar, such as the learning rate, which Optax makes per leaf."""
        first = atoms[0]
        if any(atom_shape(atom) or atom.aval != first.aval for atom in atoms):
            return False
        if all(isinstance(atom, Literal) for atom in atoms):
            return len({repr(read({}, atom)) for atom in atoms}) == 1
        if all(atom is first for atom in atoms):
            return True
        eqns = self._like_makers(atoms) if depth else []
        columns = zip(*(eqn.invars for eqn in eqns), strict=True)
        return bool(eqns) and all(self._are_one_scalar(column, depth - 1) for column in columns)

    def _before_broadcast(self, atom: Atom) -> Atom:
        eqn = self.maker(atom)
        if eqn and eqn.primitive.name == "broadcast_in_dim" and not atom_shape(eqn.invars[0]):
            return eqn.invars[0]
        return atom

    def _like_makers(self, atoms: Sequence[Atom]) -> list[JaxprEqn]:
        """The equations that make the atoms, if all are the same elementwise operation."""
        eqns: list[Any] = list(map(self.maker, atoms))
        if not all(eqns) or eqns[0].primitive.name not in ELEMENTWISE:
            return []
        first = _operation(eqns[0])
        return eqns if all(_operation(eqn) == first for eqn in eqns) else []


def _key(atoms: Sequence[Atom], shapes: Shapes) -> Hashable:
    return tuple(map(id, atoms)), shapes


def _operation(eqn: Any) -> object:
    return eqn.primitive, eqn.params, [atom.aval.dtype for atom in eqn.invars]


def _keeps_shape(eqn: JaxprEqn) -> bool:
    return all(atom_shape(atom) in ((), atom_shape(eqn.outvars[0])) for atom in eqn.invars)


class Replay:
    """A function from a list of arrays to a list of arrays, traced for arguments like these.

    It drops custom derivative rules, so it is not to be differentiated.
    """

    def __init__(self, fun: Callable[[list[Any]], list[Any]], args: Operands) -> None:
        self._closed = inline_calls(
            jax.make_jaxpr(fun)(args), also=lambda eqn: eqn.primitive.name == "custom_jvp_call"
        )

    def joiner(self, args: Sequence[Operand], vectors: Mapping[tuple[int, ...], Operand]) -> Joiner:
        """The results, for a caller who wants some of them end to end in vectors."""
        return Joiner(self._closed, args, vectors)

    @property
    def dtypes(self) -> list[Any]:
        avals: Any = self._closed.out_avals
        return [aval.dtype for aval in avals]

    @property
    def is_cheap(self) -> bool:
        """Whether it has no product, loop or side effect, and so costs little to run twice."""
        costly = {*CONTRACTIONS, "scan", "while"}
        return not any_nested(
            self._closed.eqns, lambda eqn: eqn.primitive.name in costly or has_side_effects(eqn)
        )

    def variants(
        self, args: Sequence[Operand], changes: Sequence[tuple[Mapping[int, Any], Sequence[int]]]
    ) -> tuple[Operands, list[dict[int, Operand]]]:
        """The results for `args`, and some of them again for each of several changed inputs.

        A change is the new arguments and the wanted results, each by position. Only the equations
        between the two run again.
        """
        jaxpr, run = self._closed.jaxpr, LazyRun(self._closed, args)
        for eqn in jaxpr.eqns:
            run.run(eqn)
        changed = {jaxpr.invars[i] for new, _ in changes for i in new}
        stale = dependents(jaxpr, changed) - changed
        shared = {var: value for var, value in run.computed.items() if var not in stale}

        def variant(new: Mapping[int, Operand], wanted: Sequence[int]) -> dict[int, Operand]:
            own, inputs = copy.copy(run), {jaxpr.invars[i]: value for i, value in new.items()}
            own.computed = collections.ChainMap(inputs, shared)
            return {i: own[jaxpr.outvars[i]] for i in wanted}

        return run.values(jaxpr.outvars), [variant(*each) for each in changes]
