"""What the text of a program says about the signs of its values, whatever its inputs."""

import enum
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from treefreeze._jaxprs import operations
from treefreeze._jaxprs.walk import Atom, is_inexact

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
_SUMS = (operations.ROUTING | {"add"}) - {"scatter-sub"}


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

    def number(self, atom: Atom) -> Any:
        """The one real number that fills an array, if it is computed from literals, or `None`."""
        if isinstance(atom, Var):
            return self._numbers.get(atom)
        return np.asarray(atom.val) if np.ndim(atom.val) == 0 and not is_complex(atom) else None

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
            aval: Any = result.aval
            with np.errstate(all="ignore"):
                self._numbers[result] = np.asarray(_ARITHMETIC[name](*numbers)).astype(aval.dtype)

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


def is_complex(atom: Atom) -> bool:
    aval: Any = atom.aval
    return is_inexact(atom) and jnp.issubdtype(aval.dtype, jnp.complexfloating)
