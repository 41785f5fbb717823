"""Doing the same elementwise work on many small arrays as one operation on their concatenation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from treefreeze._jaxprs.effects import has_side_effects
from treefreeze._jaxprs.operations import ELEMENTWISE, TESTS
from treefreeze._jaxprs.walk import Atom, ClosedJaxpr, atom_shape, bind, read

_JOINABLE = ELEMENTWISE | TESTS | {"and", "not", "or", "select_n", "xor"}
_DEEPEST = 100  # operations in a row, to stay within Python's limit on recursion
_DEEPEST_SCALAR = 6

Shapes = tuple[tuple[int, ...], ...]


class Joiner:
    """Runs as much of a flat jaxpr as its results need, joining what it can.

    Args:
        closed: The jaxpr, with no nested calls.
        args: Its arguments.
        vectors: By the positions of some arguments, a vector in which they already lie end to end.
    """

    def __init__(
        self, closed: ClosedJaxpr, args: Sequence[Any], vectors: Mapping[tuple[int, ...], Any]
    ) -> None:
        self._jaxpr = jaxpr = closed.jaxpr
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        self._env = dict(zip(inputs, [*closed.consts, *args], strict=True))
        self._makers = {var: i for i, eqn in enumerate(jaxpr.eqns) for var in eqn.outvars}
        self._vectors = {}
        for positions, vector in vectors.items():
            atoms = [jaxpr.invars[position] for position in positions]
            self._vectors[_key(atoms, tuple(map(atom_shape, atoms)))] = vector
        self._run([i for i, eqn in enumerate(jaxpr.eqns) if has_side_effects(eqn)])

    def result(self, position: int) -> Any:
        return self._value(self._jaxpr.outvars[position])

    def joined(self, positions: Sequence[int]) -> Any:
        """These results, end to end in one vector."""
        atoms = [self._jaxpr.outvars[position] for position in positions]
        return self._join(atoms, tuple(map(atom_shape, atoms)), _DEEPEST)

    def _join(self, atoms: Sequence[Atom], shapes: Shapes, depth: int) -> Any:
        """The atoms, each broadcast to its shape, end to end."""
        atoms = list(map(self._before_broadcast, atoms))
        key = _key(atoms, shapes)
        if key not in self._vectors:
            self._vectors[key] = self._build(atoms, shapes, depth)
        return self._vectors[key]

    def _build(self, atoms: Sequence[Atom], shapes: Shapes, depth: int) -> Any:
        if self._are_one_scalar(atoms, _DEEPEST_SCALAR):
            return jnp.broadcast_to(self._value(atoms[0]), sum(map(math.prod, shapes)))
        eqns = self._like_makers(atoms) if depth and tuple(map(atom_shape, atoms)) == shapes else []
        if eqns and all(_keeps_shape(eqn) for eqn in eqns):
            columns = zip(*(eqn.invars for eqn in eqns), strict=True)
            return bind(eqns[0], [self._join(column, shapes, depth - 1) for column in columns])[0]
        pairs = zip(atoms, shapes, strict=True)
        return jnp.concatenate([jnp.broadcast_to(self._value(x), s).ravel() for x, s in pairs])

    def _are_one_scalar(self, atoms: Sequence[Atom], depth: int) -> bool:
        """Optax computes such numbers as its learning rate anew for each array."""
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

    def _maker(self, atom: Atom) -> JaxprEqn | None:
        if isinstance(atom, Var) and atom in self._makers:
            return self._jaxpr.eqns[self._makers[atom]]
        return None

    def _before_broadcast(self, atom: Atom) -> Atom:
        eqn = self._maker(atom)
        if eqn and eqn.primitive.name == "broadcast_in_dim" and not atom_shape(eqn.invars[0]):
            return eqn.invars[0]
        return atom

    def _like_makers(self, atoms: Sequence[Atom]) -> list[JaxprEqn]:
        """The equations that make the atoms, if they are all the same elementwise operation."""
        eqns: list[Any] = list(map(self._maker, atoms))
        if not all(eqns) or eqns[0].primitive.name not in _JOINABLE:
            return []
        first = _operation(eqns[0])
        return eqns if all(_operation(eqn) == first for eqn in eqns) else []

    def _value(self, atom: Atom) -> Any:
        if isinstance(atom, Var) and atom not in self._env:
            self._run([self._makers[atom]])
        aval: Any = atom.aval
        value = read(self._env, atom)
        return value if hasattr(value, "aval") else jnp.asarray(value, aval.dtype)

    def _run(self, wanted: list[int]) -> None:
        """Run these equations, after all that they depend on."""
        needed = set()
        while wanted:
            if (number := wanted.pop()) not in needed:
                needed.add(number)
                operands = (x for x in self._jaxpr.eqns[number].invars if isinstance(x, Var))
                wanted += [self._makers[var] for var in operands if var not in self._env]
        for eqn in (self._jaxpr.eqns[number] for number in sorted(needed)):
            results = bind(eqn, [read(self._env, atom) for atom in eqn.invars])
            self._env.update(zip(eqn.outvars, results, strict=True))


def _key(atoms: Sequence[Atom], shapes: Shapes) -> Any:
    return tuple(map(id, atoms)), shapes


def _operation(eqn: Any) -> Any:
    return eqn.primitive, eqn.params, [atom.aval.dtype for atom in eqn.invars]


def _keeps_shape(eqn: JaxprEqn) -> bool:
    return all(atom_shape(atom) in ((), atom_shape(eqn.outvars[0])) for atom in eqn.invars)
