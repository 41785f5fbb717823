"""The values inside a program, computed only when a rule asks for them."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence

import jax
from jax.extend.core import JaxprEqn, Literal, Var

from treefreeze._compat import ClosedJaxpr
from treefreeze._jaxpr.atoms import Atom, is_among, is_inexact, is_plain_array
from treefreeze._jaxpr.dataflow import LazyRun, dependents, perturbed_variables, reads, with_carry
from treefreeze._jaxpr.derivatives import chosen, trace_primal
from treefreeze._jaxpr.primitives import BARRIERS, REDERIVED
from treefreeze._jaxpr.walk import bind, function_name, has_side_effects, inline_calls, silence
from treefreeze._nan_safe.hazards import Hazard, Hazards, Signs
from treefreeze._nan_safe.masks import ALL, Mask, intersection
from treefreeze._nan_safe.overflow import overflowing
from treefreeze._types import Operand, Operands

_PREFIX, _SUFFIX = "treefreeze_repair_of_", "_with_subgradients"


class NoRule(Exception):
    """An equation cannot be analysed, and so keeps its ordinary derivative."""


@dataclasses.dataclass(frozen=True)
class Context:
    """What is known of a program's surroundings, and of its first inputs. By default, nothing.

    Attributes:
        independent: For each input, whether it is independent of all that is differentiated:
            `None`, `ALL` or a boolean scalar.
        hazards: For each input, what may be true of it.
        continuous: Whether nothing around the program is at a jump, in the same form.
        subgradient: Whether a norm of zero has gradient zero.
        constant: For each input, more elements that are constant. See `constants`.
    """

    independent: Sequence[Mask] = ()
    hazards: Sequence[Hazard] = ()
    continuous: Mask = None
    subgradient: bool = False
    constant: Sequence[Mask] = ()


UNKNOWN = Context()


class Probe(LazyRun):
    """A program with its nested `jit`s inlined, and the values of its variables at one input.

    Args:
        closed: The program.
        args: Its inputs. `None` stands for a value that is not available, such as a tangent.
        perturbed: For each input, whether a derivative is being taken with respect to it.
        context: What else is known of its inputs.
        detach: Whether the values are constants to JAX's differentiation.

    Attributes:
        consulted: The variables whose values have been asked for.
        constants: The masks that `constants.constant_mask` has found.
        continuity: What `norms.continuous` has found of each equation, by which of its
            operands come from the norm.
    """

    def __init__(
        self,
        closed: ClosedJaxpr,
        args: Sequence[Operand | None],
        perturbed: Sequence[bool],
        context: Context = UNKNOWN,
        *,
        detach: bool = True,
    ) -> None:
        # The masks do the work of a nested `nan_safe`, unless the values keep their derivatives.
        flat = inline_calls(closed, lambda e: detach and is_repair(e) and not takes_subgradients(e))
        super().__init__(flat, args)
        jaxpr = self.jaxpr
        self.consulted: set[Var] = set()
        given = zip(jaxpr.invars, context.constant, strict=False)
        self.constants: dict[Var, Mask] = {var: mask for var, mask in given if mask is not None}
        self.continuity: dict[tuple[JaxprEqn, tuple[bool, ...]], Mask] = {}
        self.context, self._detach = context, detach
        self._independent: dict[Var, Mask] = dict.fromkeys(jaxpr.constvars, ALL)
        self._independent.update(itertools.zip_longest(jaxpr.invars, context.independent))
        self._perturbed = perturbed_variables(jaxpr, chosen(jaxpr.invars, perturbed))

        missing = [var for var in jaxpr.invars if var not in self.computed]
        self.tangents = dependents(jaxpr, missing)
        unrepeatable = [v for e in jaxpr.eqns if has_side_effects(silence(e)) for v in e.outvars]
        self._unknown = self.tangents | dependents(jaxpr, unrepeatable)

    @functools.cached_property
    def signs(self) -> Signs:
        return Signs(self.jaxpr)

    @functools.cached_property
    def hazards(self) -> Hazards:
        given = self.context.hazards
        inputs = [*given, *[Hazard.SINGULAR] * (len(self.jaxpr.invars) - len(given))]
        return Hazards(self.jaxpr, self.signs, self._perturbed, inputs)

    @functools.cached_property
    def overflowing(self) -> set[JaxprEqn]:
        found = overflowing(self.jaxpr, self.signs)
        return {eqn for eqn in found if not any(map(self.is_tangent, eqn.invars))}

    def independent(self, atom: Atom) -> Mask:
        """Whether the whole of `atom` is independent of all that is differentiated."""

        def look_up(atom: Atom) -> Mask:
            return self._independent[atom] if isinstance(atom, Var) else ALL

        for eqn in self.ancestors([atom], lambda var: var not in self._independent):
            flags = {id(flag): flag for flag in map(look_up, eqn.invars)}.values()
            known = all(map(self.knows, eqn.invars)) and not any(flag is None for flag in flags)
            flag = functools.reduce(intersection, flags, ALL) if known else None
            self._independent.update(dict.fromkeys(eqn.outvars, flag))
        return look_up(atom)

    def knows(self, atom: Atom) -> bool:
        """Whether the value of `atom` can be computed here, without a tangent or a side effect."""
        return isinstance(atom, Literal) or (is_plain_array(atom) and atom not in self._unknown)

    def require(self, atoms: Iterable[Atom]) -> None:
        if not all(map(self.knows, atoms)):
            raise NoRule

    def require_linear(self) -> None:
        """Refuse a program that compares or rounds its tangents: a guard would change them."""
        for eqn in self.jaxpr.eqns:
            reads_values = eqn.primitive.name in BARRIERS or not any(map(is_inexact, eqn.outvars))
            if reads_values and reads(eqn, self.tangents):
                raise NoRule

    def is_tangent(self, atom: Atom) -> bool:
        """Whether `atom` depends on an input that is not available."""
        return is_among(atom, self.tangents)

    def perturbed(self, atoms: Iterable[Atom]) -> list[bool]:
        return [is_among(atom, self._perturbed) for atom in atoms]

    def __getitem__(self, atom: Atom) -> Operand:
        self.require([atom])
        if isinstance(atom, Var):
            self.consulted.add(atom)
        return super().__getitem__(atom)

    def _compute(self, eqn: JaxprEqn, operands: Operands) -> Operands:
        """An equation's results as differentiation gives them, so that ties fall as in JAX."""
        eqn, perturbed = silence(eqn), self.perturbed(eqn.invars)
        if self._detach and eqn.primitive.name in REDERIVED and any(perturbed):
            # A rule may have effects, or refuse an operand that `perturbed` overestimates.
            with contextlib.suppress(Exception):
                inner = Probe(trace_primal(eqn, perturbed), operands, [False] * len(operands))
                return inner.values(inner.jaxpr.outvars)
        return bind(eqn, operands)

    def _read(self, atom: Atom) -> Operand:
        value = super()._read(atom)
        is_input = isinstance(atom, Var) and atom not in self._makers
        detach = self._detach and is_input and is_inexact(atom)
        return jax.lax.stop_gradient(value) if detach else value


def body_context(probe: Probe, atoms: Sequence[Atom], continuous: Mask) -> Context:
    """The context of a body whose inputs are `atoms`."""
    hazards = [probe.hazards.lasting([atom]) for atom in atoms]
    return Context(
        list(map(probe.independent, atoms)), hazards, continuous, probe.context.subgradient
    )


def loop_context(
    eqn: JaxprEqn,
    probe: Probe,
    atoms: Sequence[Atom],
    body: ClosedJaxpr,
    carry: range,
    continuous: Mask,
) -> Context:
    """The context of a loop's body that holds at every step. `atoms` are its first inputs."""
    context = body_context(probe, atoms, continuous)
    # A loop's layers do not count as first ones, whose masks would differ from step to step.
    independent, hazards = list(context.independent), [h | Hazard.DEEP for h in context.hazards]
    varying = with_carry(body, carry, [flag is None for flag in independent], dependents)
    shared = functools.reduce(intersection, [flag for flag in independent if flag is not None], ALL)
    later = probe.hazards.lasting(eqn.outvars) | probe.hazards.lasting(atoms) & Hazard.SINGULAR
    later |= Hazard.SINGULAR if probe.hazards.is_singular(eqn) else Hazard.NONE
    for i in carry:
        independent[i] = None if varying[i] else shared
        hazards[i] = hazards[i] & ~(Hazard.INFINITE | Hazard.POLE) | later
    return dataclasses.replace(context, independent=independent, hazards=hazards)


def marked_name(outputs: int, subgradient: bool) -> str:
    """The name by which a call of `nan_safe` is recognised in a jaxpr. It holds the options."""
    return f"{_PREFIX}{outputs}{_SUFFIX if subgradient else ''}"


def is_repair(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "custom_jvp_call" and function_name(eqn).startswith(_PREFIX)


def repaired_outputs(eqn: JaxprEqn) -> int:
    return int(function_name(eqn).removeprefix(_PREFIX).removesuffix(_SUFFIX))


def takes_subgradients(eqn: JaxprEqn) -> bool:
    return function_name(eqn).endswith(_SUFFIX)
