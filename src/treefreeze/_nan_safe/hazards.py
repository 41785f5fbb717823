"""What a jaxpr alone says of its values: their signs, and where a derivative may not be finite.

The hazards decide only where a repair is worth its cost. No derivative is right or wrong by them.
"""

import enum
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.dtypes import float0
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from treefreeze._compat import ClosedJaxpr, primitive_name
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import (
    Atom,
    atom_shape,
    aval_of,
    dot_axes,
    is_among,
    is_complex,
    is_inexact,
)
from treefreeze._jaxpr.primitives import PLAIN_CALLS
from treefreeze._jaxpr.walk import any_nested, inline_calls, sub_jaxprs

_COPIES = frozenset({"broadcast_in_dim", "convert_element_type", "reshape", "stop_gradient"})
# Enough to follow a scale such as `1 / jnp.sqrt(width)`, and the divisor in `jnp.var`.
_ARITHMETIC: dict[str, Callable[..., Any]] = dict.fromkeys(_COPIES, lambda x: x) | {
    "add": operator.add,
    "div": operator.truediv,
    "gt": operator.gt,
    "mul": operator.mul,
    "neg": operator.neg,
    "sqrt": np.sqrt,
    "sub": operator.sub,
}
_SUMS = (primitives.ROUTING | {"add"}) - {"scatter-sub"}

_HARMLESS = (
    primitives.REGULAR
    | primitives.LINEAR
    | primitives.EXTREMA
    | primitives.BARRIERS
    | primitives.ROUTING
    | primitives.CONTESTS
    | primitives.CONTRACTIONS
    | PLAIN_CALLS
)
_WIDE = 16
_KEEP_ELEMENTS = (primitives.ARITHMETIC | primitives.ROUTING) - {"cumsum", "reduce_sum"}


class Sign(enum.Flag):
    """What is certain of every element of a real array, unless it is NaN or has underflowed.

    `SQUARES` is a sum of squares with positive weights, which is zero only where they all are.
    """

    UNKNOWN = 0
    NONNEGATIVE = enum.auto()
    POSITIVE = enum.auto()
    SQUARES = enum.auto()


_POSITIVE, _SQUARES = Sign.NONNEGATIVE | Sign.POSITIVE, Sign.NONNEGATIVE | Sign.SQUARES


class Signs:
    """The signs of the variables of a program with no nested `jit`."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._numbers: dict[Var, Any] = {}
        self._signs: dict[Var, Sign] = {}
        for eqn in jaxpr.eqns:
            if len(eqn.outvars) == 1:
                self._fold(eqn)
                self._signs[eqn.outvars[0]] = self._infer(eqn)

    def number(self, atom: Atom) -> np.ndarray | None:
        """The one real number that fills an array, if it is computed from literals, or `None`."""
        if isinstance(atom, Var):
            return self._numbers.get(atom)
        is_real = not is_complex(atom) and aval_of(atom).dtype != float0
        return np.asarray(atom.val) if np.ndim(atom.val) == 0 and is_real else None

    def has(self, atom: Atom, sign: Sign) -> bool:
        return sign in self._of(atom)

    def _of(self, atom: Atom) -> Sign:
        if (number := self.number(atom)) is not None:
            return _SQUARES if number == 0 else _POSITIVE if number > 0 else Sign.UNKNOWN
        return self._signs.get(atom, Sign.UNKNOWN) if isinstance(atom, Var) else Sign.UNKNOWN

    def _fold(self, eqn: JaxprEqn) -> None:
        name, (result,) = eqn.primitive.name, eqn.outvars
        if (
            name not in _ARITHMETIC
            or is_complex(result)
            or not (is_inexact(result) or name == "gt")
        ):
            return
        numbers = list(map(self.number, eqn.invars))
        if all(number is not None for number in numbers):
            with np.errstate(all="ignore"):
                self._numbers[result] = np.asarray(_ARITHMETIC[name](*numbers)).astype(
                    aval_of(result).dtype
                )

    def _infer(self, eqn: JaxprEqn) -> Sign:
        name, atoms = eqn.primitive.name, eqn.invars
        if not is_inexact(eqn.outvars[0]) or any(map(is_complex, [*atoms, *eqn.outvars])):
            return Sign.UNKNOWN
        signs = [self._of(atom) for atom in atoms if is_inexact(atom)]
        if self._is_square(eqn):
            return _SQUARES
        if name in ("abs", "exp", "logistic"):
            return Sign.NONNEGATIVE
        if not signs:
            return Sign.UNKNOWN
        common, either = Sign(signs[0]), Sign(signs[0])
        for sign in signs:
            common, either = common & sign, either | sign
        if name == "select_n" and (which := self.number(atoms[0])) is not None:
            return signs[int(np.clip(which, 0, len(signs) - 1))]
        if name == "max":
            return either & _POSITIVE
        if name in ("sqrt", "rsqrt"):
            return common & _POSITIVE
        if name in ("mul", "div"):
            scaled = self.number(atoms[1]) is not None and Sign.POSITIVE in signs[1]
            scaling = self.number(atoms[0]) is not None and Sign.POSITIVE in signs[0]
            return (
                signs[0]
                if scaled
                else signs[1]
                if scaling and name == "mul"
                else common & _POSITIVE
            )
        if name == "add" and Sign.NONNEGATIVE in common:
            return common | (either & _POSITIVE)
        if name == "gather":  # It may fill in any number for an index that is out of range.
            return Sign.UNKNOWN
        return common if name in _SUMS or name == "convert_element_type" else Sign.UNKNOWN

    def _is_square(self, eqn: JaxprEqn) -> bool:
        name, atoms = eqn.primitive.name, eqn.invars
        if name == "mul":
            return atoms[0] is atoms[1] and not isinstance(atoms[0], Literal)
        if name == "integer_pow":
            return eqn.params["y"] > 0 and eqn.params["y"] % 2 == 0
        return name == "square" or (name == "pow" and bool(self.number(atoms[1]) == 2))


class Hazard(enum.Flag):
    """What may be true of a variable.

    Attributes:
        SINGULAR: It is computed through an operation that has a singularity.
        INFINITE: Some of its elements are constant and infinite, like `log(dose)` at dose zero.
        POLE: Such an element has made a derivative infinite, as in `n * log(dose)`.
        COMPUTED: It is more than a sum or a rearrangement of inputs.
        LAYER: It is a matrix product or a convolution, with perhaps something added.
        WIDE: It is such a layer, and each element of its operands goes into many of its own.
        DEEP: It is computed from a nonlinear function of a layer.
        EXPOSED: It may hold an infinity from the data, as `log(x) @ w` may.
        EXPONENTIAL: It is a result of `exp`.
        NORMALISER: It is a sum of those, as in the denominator of `softmax`.
    """

    NONE = 0
    SINGULAR = enum.auto()
    INFINITE = enum.auto()
    POLE = enum.auto()
    COMPUTED = enum.auto()
    LAYER = enum.auto()
    WIDE = enum.auto()
    DEEP = enum.auto()
    EXPOSED = enum.auto()
    EXPONENTIAL = enum.auto()
    NORMALISER = enum.auto()


_INFINITIES = Hazard.INFINITE | Hazard.POLE
# What a value keeps as it goes into or out of a loop, a branch or another body.
_LASTING = _INFINITIES | Hazard.SINGULAR | Hazard.DEEP | Hazard.EXPOSED


class Hazards:
    """The hazards of the variables of a program with no nested `jit`.

    Args:
        jaxpr: The program.
        signs: The signs of its variables.
        perturbed: The variables that are differentiated.
        inputs: The hazards that its inputs bring with them.
    """

    def __init__(
        self, jaxpr: Jaxpr, signs: Signs, perturbed: set[Var], inputs: Sequence[Hazard]
    ) -> None:
        self._signs, self._perturbed = signs, perturbed
        self._bodies: dict[JaxprEqn, Hazard] = {}
        self._found = dict.fromkeys(filter(is_inexact, jaxpr.constvars), Hazard.INFINITE)
        for var, hazard in zip(jaxpr.invars, inputs, strict=True):
            fixed = Hazard.INFINITE | hazard & Hazard.EXPOSED
            self._found[var] = fixed if is_inexact(var) and var not in perturbed else hazard
        for eqn in jaxpr.eqns:
            if results := list(filter(is_inexact, eqn.outvars)):
                self._found |= dict.fromkeys(results, self._infer(eqn))

    def of(self, atom: Atom) -> Hazard:
        if (number := self._signs.number(atom)) is not None:
            return Hazard.INFINITE if np.isinf(number) else Hazard.NONE
        return self._found.get(atom, Hazard.NONE) if isinstance(atom, Var) else Hazard.NONE

    def has(self, atom: Atom, hazard: Hazard) -> bool:
        return bool(hazard & self.of(atom))

    def lasting(self, atoms: Iterable[Atom]) -> Hazard:
        """The hazards that any of `atoms` takes into a body, or out of one."""
        return functools.reduce(operator.or_, map(self.of, atoms), Hazard.NONE) & _LASTING

    def is_singular(self, eqn: JaxprEqn) -> bool:
        """Whether the operation itself may meet a singularity."""
        name = primitive_name(eqn)
        if name in _HARMLESS or not any(map(is_inexact, eqn.outvars)) or not eqn.invars:
            return False
        if name == "div":
            return not self._is_positive(eqn.invars[1]) and not self._is_regular(eqn.invars[1])
        if name == "integer_pow" and eqn.params["y"] >= 0:
            return False
        if name == "log" and self.has(eqn.invars[0], Hazard.INFINITE):  # A sum of `exp(-inf)`.
            return not self._signs.has(eqn.invars[0], Sign.POSITIVE)
        if name in primitives.SINGULAR_AT_ZERO:
            return not self._is_positive(eqn.invars[0])
        return not sub_jaxprs(eqn) or Hazard.SINGULAR in self._inside(eqn)

    def makes_infinities(self, eqn: JaxprEqn) -> bool:
        """Whether a body is worth searching for constant elements, even if it is given no pole.

        To search a loop is to run it again. Only in log space is its state meant to be infinite.
        """
        if eqn.primitive.name == "scan":
            return self.is_singular(eqn) and any_nested([eqn], _is_logarithm)
        return self.is_singular(eqn)

    def follows_network(self, eqn: JaxprEqn) -> bool:
        """Whether its operands come from layers and no singularity, as a classifier's margins do.

        Any label that multiplies those might be infinite, but to ask would slow every such loss.
        """
        return self.lasting(eqn.invars) & (Hazard.DEEP | Hazard.SINGULAR) == Hazard.DEEP

    def is_activation(self, eqn: JaxprEqn) -> bool:
        """Whether an operation such as ReLU follows a wide layer with no singularity behind it.

        Then, unless the data is infinite, what it discards is finite and has finite derivatives.
        """
        perturbed = [atom for atom in eqn.invars if self._is_perturbed(atom)]
        relevant = Hazard.WIDE | Hazard.SINGULAR | Hazard.EXPOSED
        tame = (self.of(atom) & relevant == Hazard.WIDE for atom in perturbed)
        return len(perturbed) == 1 and all(tame) and not self.is_singular(eqn)

    def _inside(self, eqn: JaxprEqn) -> Hazard:
        """The hazards of what an equation's bodies return. Only infinities come from outside."""
        if eqn not in self._bodies:
            given = [self.lasting([atom]) & _INFINITIES for atom in eqn.invars]
            found = (_of_results(body, given) for body in sub_jaxprs(eqn))
            self._bodies[eqn] = functools.reduce(operator.or_, found, Hazard.NONE)
        return self._bodies[eqn]

    def _is_perturbed(self, atom: Atom) -> bool:
        return is_among(atom, self._perturbed)

    def _layer(self, eqn: JaxprEqn) -> Hazard:
        """The first layer reads the data. To doubt frozen weights too would slow every other."""
        hazards = list(map(self.of, eqn.invars))
        first = not any(Hazard.DEEP in each for each in hazards)
        doubted = Hazard.EXPOSED | (Hazard.INFINITE if first else Hazard.NONE)
        found = Hazard.LAYER | (Hazard.WIDE if _is_wide(eqn) else Hazard.NONE)
        exposed = any(each & doubted and Hazard.DEEP not in each for each in hazards)
        return found | Hazard.EXPOSED if exposed else found

    def _wide(self, eqn: JaxprEqn) -> Hazard:
        """A wide layer stays one when it is rearranged, or a bias is added to it."""
        others = [atom for atom in eqn.invars if not self.has(atom, Hazard.WIDE)]
        plain = not any(self.has(atom, Hazard.COMPUTED) for atom in others)
        whole = eqn.primitive.name not in primitives.INDEXING
        return Hazard.WIDE if plain and whole and len(others) < len(eqn.invars) else Hazard.NONE

    def _is_positive(self, atom: Atom) -> bool:
        return self._signs.has(atom, Sign.POSITIVE) or self.has(atom, Hazard.NORMALISER)

    def _is_regular(self, atom: Atom) -> bool:
        number = self._signs.number(atom)
        return number is not None and bool(number != 0)

    def _infer(self, eqn: JaxprEqn) -> Hazard:
        name, before = eqn.primitive.name, Hazard.NONE
        for atom in eqn.invars:
            before |= self.of(atom)
        perturbed = list(map(self._is_perturbed, eqn.invars))
        singular = self.is_singular(eqn)
        found = before & Hazard.SINGULAR | (Hazard.SINGULAR if singular else Hazard.NONE)
        if not any(var in self._perturbed for var in eqn.outvars):
            if singular or Hazard.EXPOSED in before:
                return Hazard.INFINITE | Hazard.EXPOSED
            return before & Hazard.INFINITE
        found |= before & (Hazard.DEEP | Hazard.EXPOSED)
        if name in primitives.LINEAR or name in primitives.ROUTING:
            summed = name == "reduce_sum" and Hazard.EXPONENTIAL in before
            found |= before & (Hazard.COMPUTED | Hazard.LAYER | Hazard.NORMALISER) | self._wide(eqn)
            found |= Hazard.NORMALISER | before & Hazard.INFINITE if summed else Hazard.NONE
        else:
            found |= Hazard.COMPUTED | (Hazard.EXPONENTIAL if name == "exp" else Hazard.NONE)
        if name in primitives.CONTRACTIONS:
            return found & ~Hazard.EXPOSED | self._layer(eqn)
        if Hazard.LAYER in before and Hazard.LAYER not in found:
            found = found & ~Hazard.EXPOSED | Hazard.DEEP
        if sub_jaxprs(eqn):
            followed = {
                "cond": True,
                "remat2": True,
                "scan": self.makes_infinities(eqn),
                "custom_jvp_call": Hazard.INFINITE in before and not self.follows_network(eqn),
            }.get(name)
            kept = Hazard.DEEP | (_INFINITIES if followed else Hazard.NONE)
            return found | self._inside(eqn) & kept
        # Biases and attention masks are added to layers. Following those would slow every network.
        if name not in _KEEP_ELEMENTS or Hazard.LAYER in found or is_complex(eqn.outvars[0]):
            return found
        found |= before & _INFINITIES
        scales = name in ("mul", "div") and any(
            self.has(atom, Hazard.INFINITE) and other
            for atom, other in zip(eqn.invars, perturbed[::-1], strict=True)
        )
        pole = singular and (name == "pow" or name not in primitives.CUSPS)
        return found | _INFINITIES if pole or scales else found


def _is_logarithm(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in ("log", "log1p", "log2")


def _is_wide(eqn: JaxprEqn) -> bool:
    shape = atom_shape(eqn.outvars[0])
    if eqn.primitive.name != "dot_general":
        return shape[eqn.params["dimension_numbers"].out_spec[1]] >= _WIDE
    batch = len(eqn.params["dimension_numbers"][1][0])
    free = ([shape[axis] for axis in axes.values() if axis >= batch] for axes in dot_axes(eqn))
    return min(map(math.prod, free)) >= _WIDE


def _of_results(body: ClosedJaxpr, operands: Sequence[Hazard]) -> Hazard:
    """The hazards of what a body returns, if its inputs are an equation's last `operands`."""
    jaxpr = inline_calls(body).jaxpr
    inputs = [*[Hazard.NONE] * len(jaxpr.invars), *operands][len(operands) :]
    everything = {*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)}
    return Hazards(jaxpr, Signs(jaxpr), everything, inputs).lasting(jaxpr.outvars)
