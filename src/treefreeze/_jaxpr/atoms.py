"""Questions about one atom of a jaxpr: a variable, or a literal."""

from collections.abc import Container
from typing import Any, cast

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Var

Atom = Var | Literal


def aval_of(atom: Atom) -> jax.core.ShapedArray:
    """The type of an atom that is known to be a plain array."""
    return cast("jax.core.ShapedArray", atom.aval)


def atom_shape(atom: Atom) -> tuple[Any, ...]:
    """An atom's shape. Under `jax.export` its sizes may be symbolic."""
    return getattr(atom.aval, "shape", ())


def is_plain_array(atom: Atom) -> bool:
    """Whether this is a plain array, rather than a mutable reference or a token."""
    return isinstance(atom.aval, jax.core.ShapedArray)


def is_inexact(atom: Atom) -> bool:
    """Whether this is an array of floats or complex numbers, and so can have a derivative."""
    return is_plain_array(atom) and jnp.issubdtype(aval_of(atom).dtype, jnp.inexact)


def is_complex(atom: Atom) -> bool:
    return is_inexact(atom) and jnp.issubdtype(aval_of(atom).dtype, jnp.complexfloating)


def dot_axes(eqn: JaxprEqn) -> list[dict[int, int]]:
    """For each operand of a `dot_general`, the result's axis for each axis that is not summed."""
    # The result has the batch axes, then the left operand's free axes, then the right one's.
    summed, batches = eqn.params["dimension_numbers"]
    maps, start = [], len(batches[0])
    for atom, contracted, batch in zip(eqn.invars, summed, batches, strict=True):
        free = [axis for axis in range(len(atom_shape(atom))) if axis not in (*contracted, *batch)]
        maps.append({int(axis): i for i, axis in (*enumerate(batch), *enumerate(free, start))})
        start += len(free)
    return maps


def is_among(atom: Atom, variables: Container[Var]) -> bool:
    """`atom in variables`, for an atom that may be a literal and so cannot be hashed."""
    return isinstance(atom, Var) and atom in variables
