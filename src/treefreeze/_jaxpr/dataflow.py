"""What depends on what in a jaxpr, and running only the equations that a result needs."""

from collections.abc import Callable, Container, Iterable, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from treefreeze._compat import ClosedJaxpr, while_layout
from treefreeze._jaxpr.atoms import Atom, aval_of, is_among, is_inexact, is_plain_array
from treefreeze._jaxpr.derivatives import chosen
from treefreeze._jaxpr.primitives import BARRIERS, PLAIN_CALLS
from treefreeze._jaxpr.walk import bind, inputs_of, read, sub_jaxprs
from treefreeze._types import Operand, Operands


class LazyRun:
    """A jaxpr at one input. Indexing it by a variable runs the equations that this one needs.

    Args:
        closed: The jaxpr. A nested call runs whole or not at all, so inline those first.
        args: Its inputs. `None` stands for one that no wanted value depends on.

    Attributes:
        computed: The values so far.
    """

    def __init__(self, closed: ClosedJaxpr, args: Sequence[Operand | None]) -> None:
        self.closed, self.jaxpr = closed, closed.jaxpr
        self.computed: MutableMapping[Var, Any] = {
            var: value for var, value in inputs_of(closed, args).items() if value is not None
        }
        self._makers = {var: i for i, eqn in enumerate(closed.eqns) for var in eqn.outvars}

    def maker(self, atom: Atom) -> JaxprEqn | None:
        """The equation whose result `atom` is, unless it is an input or a literal."""
        if isinstance(atom, Var) and atom in self._makers:
            return self.jaxpr.eqns[self._makers[atom]]
        return None

    def ancestors(self, atoms: Iterable[Atom], follow: Callable[[Var], bool]) -> list[JaxprEqn]:
        """The equations behind `atoms`, in order, through the variables that pass `follow`."""
        needed, pending = set(), list(atoms)
        while pending:
            var = pending.pop()
            if isinstance(var, Var) and var in self._makers:
                i = self._makers[var]
                if i not in needed and follow(var):
                    needed.add(i)
                    pending += self.jaxpr.eqns[i].invars
        return [self.jaxpr.eqns[i] for i in sorted(needed)]

    def run(self, eqn: JaxprEqn) -> None:
        """Run an equation, after those that it needs and that have not yet run."""
        for each in (*self.ancestors(eqn.invars, lambda var: var not in self.computed), eqn):
            self.record(each, self._compute(each, list(map(self._read, each.invars))))

    def record(self, eqn: JaxprEqn, results: Sequence[Operand]) -> None:
        self.computed.update(zip(eqn.outvars, results, strict=True))

    def values(self, atoms: Iterable[Atom]) -> list[Any]:
        return [self[atom] for atom in atoms]

    def __getitem__(self, atom: Atom) -> Operand:
        if (eqn := self.maker(atom)) and atom not in self.computed:
            self.run(eqn)
        value = self._read(atom)
        if isinstance(value, jax.Array) or not is_plain_array(atom):
            return value
        # A literal or a NumPy constant comes in a type of JAX's own, which lacks some operators.
        dtype = aval_of(atom).dtype
        return value if dtype == jax.dtypes.float0 else jnp.asarray(value, dtype)

    def _compute(self, eqn: JaxprEqn, operands: Operands) -> Operands:
        return bind(eqn, operands)

    def _read(self, atom: Atom) -> Operand:
        return read(self.computed, atom)


def reads(eqn: JaxprEqn, variables: Container[Var]) -> bool:
    return any(is_among(atom, variables) for atom in eqn.invars)


def dependents(jaxpr: Jaxpr, sources: Iterable[Var]) -> set[Var]:
    """The variables that depend in any way on `sources`, and those themselves."""
    found = set(sources)
    for eqn in jaxpr.eqns if found else ():
        if reads(eqn, found):
            found.update(eqn.outvars)
    return found


def perturbed_variables(jaxpr: Jaxpr, sources: Iterable[Var]) -> set[Var]:
    """The variables that may have a derivative with respect to `sources`, and those themselves."""
    found = set(sources)
    for eqn in jaxpr.eqns:
        if eqn.primitive.name not in BARRIERS and reads(eqn, found):
            found.update(filter(is_inexact, eqn.outvars))
    return found


def with_carry(
    body: ClosedJaxpr, carry: range, flags: Sequence[bool], reach: Callable[..., set[Var]]
) -> list[bool]:
    """Flags on a loop body's inputs, extended to each carry that they `reach` in some step."""
    flags, before = list(flags), None
    while flags != before:
        reached, before = reach(body.jaxpr, chosen(body.jaxpr.invars, flags)), list(flags)
        for i, atom in zip(carry, body.jaxpr.outvars, strict=False):
            flags[i] |= is_among(atom, reached)
    return flags


def reads_into_condition(eqn: JaxprEqn) -> list[bool]:
    """For each carry of a `while`, whether it is a float that may decide when the loop ends."""
    condition, body, counts = while_layout(eqn)
    flags, before = inputs_behind(condition.jaxpr, [True])[counts[0] :], None
    while flags != before:
        earlier = inputs_behind(body.jaxpr, flags)[counts[1] :]
        flags, before = [now or then for now, then in zip(flags, earlier, strict=True)], flags
    return [flag and is_inexact(var) for flag, var in zip(flags, eqn.outvars, strict=True)]


def inputs_behind(jaxpr: Jaxpr, outputs: Sequence[bool]) -> list[bool]:
    """For each input, whether one of the flagged outputs depends on it."""
    needed = {atom for atom in chosen(jaxpr.outvars, outputs) if isinstance(atom, Var)}
    for eqn in reversed(jaxpr.eqns):
        wanted = [var in needed for var in eqn.outvars]
        if any(wanted):
            atoms = eqn.invars
            if eqn.primitive.name in PLAIN_CALLS:
                atoms = chosen(atoms, inputs_behind(sub_jaxprs(eqn)[0].jaxpr, wanted))
            needed.update(atom for atom in atoms if isinstance(atom, Var))
    return [var in needed for var in jaxpr.invars]
