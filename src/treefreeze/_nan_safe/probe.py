"""The values inside a program, computed only when a rule asks for them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

from treefreeze._jaxpr.dataflow import _dependents, _reads, carried, dependents, moving_variables
from treefreeze._jaxpr.derivatives import chosen, trace_primal
from treefreeze._jaxpr.primitives import BARRIERS, REDERIVED
from treefreeze._jaxpr.walk import (
    Atom,
    ClosedJaxpr,
    bind,
    function_name,
    has_side_effects,
    inline_calls,
    is_inexact,
    is_plain_array,
    read,
    silence,
)
from treefreeze._nan_safe.hazards import Hazard, Hazards, Signs
from treefreeze._nan_safe.masks import ALL, Mask, intersection
from treefreeze._nan_safe.overflow import overflowing

_PREFIX, _SUFFIX = "treefreeze_repair_of_", "_with_subgradients"


class NoRule(Exception):
    """An equation cannot be analysed, and so keeps its ordinary derivative."""


@dataclasses.dataclass(frozen=True)
class Setting:
    """What is known of a program's surroundings. By default, nothing.

    Attributes:
        fixed: For each input, whether it is independent of all that is differentiated: `None`,
            `ALL` or a boolean scalar.
        singular: For each input, whether it may have been computed through a singularity.
        continuous: Whether nothing around the program is at a jump, in the same form.
        subgradient: Whether a length of zero has slope zero.
    """

    fixed: Sequence[Mask] = ()
    singular: Sequence[bool] | None = None
    continuous: Mask = None
    subgradient: bool = False


_UNKNOWN = Setting()


class Probe:
    """A program with its nested `jit`s inlined, and the values of its variables at one input.

    Args:
        closed: The program.
        args: Its inputs. `None` stands for a value that is not available, such as a tangent.
        moving: For each input, whether a derivative is being taken with respect to it.
        setting: What else is known of its inputs.
        detach: Whether the values are constants to JAX's differentiation.

    Attributes:
        consulted: The variables whose values have been asked for.
        constants: The masks that `constants.constant` has found.
        steady: What `jumps.continuous` has found of each equation.
    """

    def __init__(
        self,
        closed: ClosedJaxpr,
        args: Sequence[Any],
        moving: Sequence[bool],
        setting: Setting = _UNKNOWN,
        *,
        detach: bool = True,
    ) -> None:
        # Guards do the work of a nested `nan_safe`. Values that keep their slopes still need it.
        self.closed = inline_calls(
            closed, lambda eqn: detach and is_repair(eqn) and not takes_subgradients(eqn)
        )
        self.jaxpr = jaxpr = self.closed.jaxpr
        self.consulted: set[Var] = set()
        self.constants: dict[Var, Mask] = {}
        self.steady: dict[JaxprEqn, Mask] = {}
        self.setting, self._detach = setting, detach
        self._fixed: dict[Var, Mask] = dict.fromkeys(jaxpr.constvars, ALL)
        self._fixed.update(zip(jaxpr.invars, setting.fixed or [None] * len(args), strict=True))
        self._eqns = [silence(eqn) for eqn in jaxpr.eqns]
        self._makers = {var: i for i, eqn in enumerate(self._eqns) for var in eqn.outvars}
        inputs = zip([*jaxpr.constvars, *jaxpr.invars], [*self.closed.consts, *args], strict=True)
        self._values = {var: value for var, value in inputs if value is not None}
        self._moving = moving_variables(jaxpr, moving)

        missing = [var for var in jaxpr.invars if var not in self._values]
        self.tangents = _dependents(jaxpr, missing)
        unrepeatable = [var for eqn in self._eqns if has_side_effects(eqn) for var in eqn.outvars]
        self._unknown = self.tangents | _dependents(jaxpr, unrepeatable)

    @functools.cached_property
    def signs(self) -> Signs:
        return Signs(self.jaxpr)

    @functools.cached_property
    def hazards(self) -> Hazards:
        inputs, flags = self.jaxpr.invars, self.setting.singular
        singular = inputs if flags is None else chosen(inputs, flags)
        return Hazards(self.jaxpr, self.signs, self._moving, singular)

    @functools.cached_property
    def overflowing(self) -> set[JaxprEqn]:
        found = overflowing(self.jaxpr, self.signs)
        return {eqn for eqn in found if not any(map(self.is_tangent, eqn.invars))}

    def maker(self, atom: Atom) -> JaxprEqn | None:
        if isinstance(atom, Var) and atom in self._makers:
            return self.jaxpr.eqns[self._makers[atom]]
        return None

    def ancestors(self, atoms: Iterable[Atom], follow: Callable[[Var], bool]) -> list[JaxprEqn]:
        """The equations behind `atoms`, in order, through the variables that pass `follow`."""
        return [self.jaxpr.eqns[i] for i in self._behind(atoms, follow)]

    def _behind(self, atoms: Iterable[Atom], follow: Callable[[Var], bool]) -> list[int]:
        needed, pending = set(), list(atoms)
        while pending:
            var = pending.pop()
            i = self._makers.get(var) if isinstance(var, Var) else None
            if isinstance(var, Var) and i is not None and i not in needed and follow(var):
                needed.add(i)
                pending += self._eqns[i].invars
        return sorted(needed)

    def fixed(self, atom: Atom) -> Mask:
        """Whether the whole of `atom` is independent of all that is differentiated."""

        def look_up(atom: Atom) -> Mask:
            return self._fixed[atom] if isinstance(atom, Var) else ALL

        for eqn in self.ancestors([atom], lambda var: var not in self._fixed):
            flags = {id(flag): flag for flag in map(look_up, eqn.invars)}.values()
            known = all(map(self.knows, eqn.invars)) and not any(flag is None for flag in flags)
            flag = functools.reduce(intersection, flags, ALL) if known else None
            self._fixed.update(dict.fromkeys(eqn.outvars, flag))
        return look_up(atom)

    def knows(self, atom: Atom) -> bool:
        return isinstance(atom, Literal) or (is_plain_array(atom) and atom not in self._unknown)

    def require(self, atoms: Iterable[Atom]) -> None:
        if not all(map(self.knows, atoms)):
            raise NoRule

    def require_linear(self) -> None:
        """Refuse a program that compares or rounds its tangents: a guard would change them."""
        for eqn in self.jaxpr.eqns:
            reads_values = eqn.primitive.name in BARRIERS or not any(map(is_inexact, eqn.outvars))
            if reads_values and _reads(eqn.invars, self.tangents):
                raise NoRule

    def is_tangent(self, atom: Atom) -> bool:
        """Whether `atom` depends on an input that is not available."""
        return isinstance(atom, Var) and atom in self.tangents

    def moving(self, atoms: Iterable[Atom]) -> list[bool]:
        return [isinstance(atom, Var) and atom in self._moving for atom in atoms]

    def record(self, eqn: JaxprEqn, results: Sequence[Any]) -> None:
        """Take an equation's results from a caller that has computed them."""
        self._values.update(zip(eqn.outvars, results, strict=True))

    def has_computed(self, var: Var) -> bool:
        return var in self._values

    def values(self, atoms: Iterable[Atom]) -> list[Any]:
        return [self[atom] for atom in atoms]

    def __getitem__(self, atom: Atom) -> Any:
        self.require([atom])
        if isinstance(atom, Var):
            self.consulted.add(atom)
        for eqn in (
            self._eqns[i] for i in self._behind([atom], lambda var: var not in self._values)
        ):
            results = self._compute(eqn, [self._read(operand) for operand in eqn.invars])
            self._values.update(zip(eqn.outvars, results, strict=True))
        aval: Any = atom.aval
        value = self._read(atom)
        if isinstance(value, jax.Array) or not is_plain_array(atom):
            return value
        # A literal or a NumPy constant comes in a type of JAX's own, which lacks some operators.
        return value if aval.dtype == jax.dtypes.float0 else jnp.asarray(value, aval.dtype)

    def _compute(self, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        """An equation's results as differentiation gives them, so that ties fall as in JAX."""
        moving = self.moving(eqn.invars)
        if self._detach and eqn.primitive.name in REDERIVED and any(moving):
            # A rule may have effects, or refuse an operand that `moving` overestimates.
            with contextlib.suppress(Exception):
                inner = Probe(trace_primal(eqn, moving), operands, [False] * len(operands))
                return inner.values(inner.jaxpr.outvars)
        return bind(eqn, operands)

    def _read(self, atom: Atom) -> Any:
        value = read(self._values, atom)
        is_input = isinstance(atom, Var) and atom not in self._makers
        detach = self._detach and is_input and is_inexact(atom)
        return jax.lax.stop_gradient(value) if detach else value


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


def marked_name(outputs: int, subgradient: bool) -> str:
    return f"{_PREFIX}{outputs}{_SUFFIX if subgradient else ''}"


def is_repair(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "custom_jvp_call" and function_name(eqn).startswith(_PREFIX)


def repaired_outputs(eqn: JaxprEqn) -> int:
    return int(function_name(eqn).removeprefix(_PREFIX).removesuffix(_SUFFIX))


def takes_subgradients(eqn: JaxprEqn) -> bool:
    return function_name(eqn).endswith(_SUFFIX)
