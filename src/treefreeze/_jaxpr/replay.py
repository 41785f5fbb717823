"""Doing the same elementwise work on many small arrays as one operation on their concatenation."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from treefreeze._jaxpr.primitives import CONTRACTIONS, ELEMENTWISE, TESTS
from treefreeze._jaxpr.walk import (
    Atom,
    ClosedJaxpr,
    atom_shape,
    bind,
    has_side_effects,
    inline_calls,
    read,
    sub_jaxprs,
)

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


class Replay:
    """A function from a list of arrays to a list of arrays, traced for arguments like these.

    It drops custom derivative rules, so it is not to be differentiated.
    """

    def __init__(self, fun: Callable[[list[Any]], list[Any]], args: list[Any]) -> None:
        self._closed = inline_calls(
            jax.make_jaxpr(fun)(args), also=lambda eqn: eqn.primitive.name == "custom_jvp_call"
        )

    def joiner(self, args: Sequence[Any], vectors: Mapping[tuple[int, ...], Any]) -> Joiner:
        """The results, for a caller who wants some of them end to end in vectors."""
        return Joiner(self._closed, args, vectors)

    @property
    def dtypes(self) -> list[Any]:
        avals: Any = self._closed.out_avals
        return [aval.dtype for aval in avals]

    @property
    def is_cheap(self) -> bool:
        """Whether it has no product, loop or side effect, and so costs little to run twice."""
        return _is_cheap(self._closed)

    def variants(
        self, args: Sequence[Any], changes: Sequence[tuple[Mapping[int, Any], Sequence[int]]]
    ) -> tuple[list[Any], list[dict[int, Any]]]:
        """The results; and for each of `changes`, some of them as they are for other arguments.

        A change is the new arguments and the wanted results, by position. It repeats only the
        equations that lie between the two.
        """
        jaxpr = self._closed.jaxpr
        env = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*self._closed.consts, *args], strict=True)
        )
        affected = {jaxpr.invars[i] for new, _ in changes for i in new}
        makers: dict[Var, int] = {}
        for number, eqn in enumerate(jaxpr.eqns):
            env.update(zip(eqn.outvars, bind(eqn, [read(env, x) for x in eqn.invars]), strict=True))
            if any(isinstance(atom, Var) and atom in affected for atom in eqn.invars):
                affected.update(eqn.outvars)
                makers.update(dict.fromkeys(eqn.outvars, number))

        def variant(new: Mapping[int, Any], wanted: Sequence[int]) -> dict[int, Any]:
            needed, pending = set(), [jaxpr.outvars[i] for i in wanted]
            while pending:
                atom = pending.pop()
                if isinstance(atom, Var) and atom in makers and makers[atom] not in needed:
                    needed.add(makers[atom])
                    pending += jaxpr.eqns[makers[atom]].invars
            own = {jaxpr.invars[i]: value for i, value in new.items()}

            def value_of(atom: Any) -> Any:
                return read(own if isinstance(atom, Var) and atom in own else env, atom)

            for eqn in (jaxpr.eqns[number] for number in sorted(needed)):
                own.update(
                    zip(eqn.outvars, bind(eqn, list(map(value_of, eqn.invars))), strict=True)
                )
            return {i: value_of(jaxpr.outvars[i]) for i in wanted}

        results = self._as_arrays([read(env, atom) for atom in jaxpr.outvars])
        return results, [variant(*each) for each in changes]

    def _as_arrays(self, results: Sequence[Any]) -> list[Any]:
        """A constant result may be a Python number."""
        pairs = zip(results, self.dtypes, strict=True)
        return [x if isinstance(x, jax.Array) else jnp.asarray(x, dtype) for x, dtype in pairs]


def _is_cheap(closed: ClosedJaxpr) -> bool:
    return not any(
        eqn.primitive.name in {*CONTRACTIONS, "scan", "while"}
        or has_side_effects(eqn)
        or not all(map(_is_cheap, sub_jaxprs(eqn)))
        for eqn in closed.jaxpr.eqns
    )
