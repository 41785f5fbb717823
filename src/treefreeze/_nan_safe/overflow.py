"""An exponential that overflows on its way into a reciprocal, as in `1 / (1 + exp(-x))`.

Its cotangent is then zero and its derivative infinite, and their true product is too small to
represent. So the operations between the two get a finite derivative wherever they overflow. A
cotangent that is not finite, as from the logarithm of that sigmoid, still makes a NaN.
"""

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import is_among, is_complex, is_inexact
from treefreeze._jaxpr.derivatives import with_tangent_of
from treefreeze._jaxpr.walk import bind
from treefreeze._nan_safe.hazards import Signs
from treefreeze._types import ListFunction, Operand, Operands

_PASSING = primitives.ROUTING | {"add", "convert_element_type", "neg", "sub"}


def overflowing(jaxpr: Jaxpr, signs: Signs) -> set[JaxprEqn]:
    """The nonlinear operations from each exponential to the reciprocals that absorb all of it."""
    escaping = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}
    for eqn in reversed(jaxpr.eqns):
        results = list(filter(is_inexact, eqn.outvars))
        for i, atom in enumerate(eqn.invars if results else []):
            carried = _carries(eqn, i) and escaping.isdisjoint(results)
            if isinstance(atom, Var) and (
                is_complex(atom) or not (carried or _absorbs(eqn, i, signs))
            ):
                escaping.add(atom)

    huge: set[Var] = set()
    found = set()
    for eqn in jaxpr.eqns:
        fed = [i for i, atom in enumerate(eqn.invars) if is_among(atom, huge)]
        grows = eqn.primitive.name in primitives.EXPONENTIALS or any(_carries(eqn, i) for i in fed)
        kept = grows and escaping.isdisjoint(eqn.outvars)
        huge.update(eqn.outvars if kept else [])
        if (kept and eqn.primitive.name in primitives.NONLINEAR) or (
            fed and eqn.primitive.name == "div"
        ):
            found.add(eqn)
    return found


def _carries(eqn: JaxprEqn, operand: int) -> bool:
    """Whether a huge operand makes a result that is about as huge, or more."""
    name = eqn.primitive.name
    if name == "integer_pow":
        return eqn.params["y"] > 0
    return name in _PASSING or name in ("mul", "square") or (name == "div" and operand == 0)


def _absorbs(eqn: JaxprEqn, operand: int, signs: Signs) -> bool:
    """Whether a huge operand gives a result of moderate size, as a divisor does."""
    name = eqn.primitive.name
    if name == "integer_pow":
        return eqn.params["y"] < 0
    if name == "pow":
        exponent = signs.number(eqn.invars[1])
        return exponent is not None and bool(exponent <= -1)
    return name in primitives.SATURATING or (name == "div" and operand == 1)


def with_finite_derivative(eqn: JaxprEqn) -> ListFunction:
    """A function to run in place of one of the `overflowing` equations."""
    name = eqn.primitive.name

    def run(operands: Operands) -> Operands:
        values = list(map(jax.lax.stop_gradient, operands))
        (result,) = bind(eqn, values)
        overflowed = jnp.isinf(result)
        if name == "pow":  # A base of zero is a pole, and one that has overflowed may come back.
            overflowed &= (values[0] > 0) & jnp.isfinite(values[0])
        elif name in ("mul", "div"):
            operands, overflowed = _unless_cancelled(name, operands, values, overflowed)
        stand_ins = [_stand_in(x, overflowed) for x in operands]
        return [with_tangent_of(result, bind(eqn, stand_ins)[0])]

    return run


def _unless_cancelled(
    name: str, operands: Operands, values: Operands, overflowed: Operand
) -> tuple[Operands, Operand]:
    """Keep the NaN where a tiny factor, or a huge numerator, might have undone the overflow."""
    limit = float(jnp.finfo(values[0].dtype).max) ** (1 / 3)
    left, right = (jnp.abs(value) for value in values)
    if name == "mul":
        cancels = [jnp.isinf(left) & (right < 1 / limit), jnp.isinf(right) & (left < 1 / limit)]
    else:
        cancels = [jnp.isinf(left) & (right > limit), jnp.isinf(right) & (left > limit)]
        overflowed &= right != 0
    poisoned = [
        with_tangent_of(
            jnp.broadcast_to(x, mask.shape), x * jnp.where(mask, jnp.nan, 1).astype(x.dtype)
        )
        for x, mask in zip(map(jnp.asarray, operands), cancels, strict=True)
    ]
    return poisoned, overflowed


def _stand_in(x: Operand, mask: Operand) -> Operand:
    """`x` with its own derivatives, but with the value 1 where it is masked."""
    if not jnp.issubdtype(jnp.result_type(x), jnp.inexact):
        return x
    x = jnp.where(mask, x, x)
    return with_tangent_of(jnp.where(mask, jnp.ones_like(x), x), x)
