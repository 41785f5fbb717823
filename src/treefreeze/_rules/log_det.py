"""How much a map stretches volumes: what a change of variables adds to a log-density."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from treefreeze._compat import ClosedJaxpr
from treefreeze._jaxpr import primitives
from treefreeze._jaxpr.atoms import atom_shape, is_among
from treefreeze._jaxpr.dataflow import dependents, reads
from treefreeze._jaxpr.derivatives import chosen
from treefreeze._jaxpr.walk import sub_jaxprs
from treefreeze._rules import map_probes
from treefreeze._tree.leaves import is_traced

_Map = Callable[[Any], Any]
_IN_ORDER = primitives.IN_PLACE | primitives.BITWISE | {"broadcast_in_dim", "reshape", "squeeze"}
_CALLS = primitives.PLAIN_CALLS | primitives.CUSTOM_CALLS


def of_elementwise(forward: _Map, x: Array) -> Float[Array, ""]:
    return jnp.log(abs(jax.grad(lambda x: jnp.sum(forward(x)))(x))).sum()


def of_any(forward: _Map, x: Array) -> Float[Array, ""]:
    """Half the log-determinant of `J.T @ J`, for the Jacobian `J` of `forward` at `x`."""
    return jnp.log(abs(jnp.diagonal(jnp.linalg.qr(_jacobian(forward, x))[1]))).sum()


def is_elementwise(forward: _Map, x: Array) -> bool:
    """Whether a function's program shows that each result depends on just its own element."""
    return _keeps_places(jax.make_jaxpr(lambda x: forward(x))(x), [True], x.size)


def is_redundant(forward: _Map, inverse: _Map, x: Array) -> bool:
    """Whether a map is seen to take many points to one, as softmax does."""
    with jax.ensure_compile_time_eval():
        point = jnp.asarray(map_probes.sample(x.shape), x.dtype)
        back = inverse(map_probes.uncached(forward(point), x.dtype))
        if is_traced(back) or np.allclose(back, point, 0, 1e-3):
            return False
        jacobian = np.asarray(_jacobian(forward, point))
    sizes = abs(jacobian).max(axis=1, keepdims=True)
    is_known = np.isfinite(jacobian).all()
    return bool(is_known and np.linalg.matrix_rank(jacobian / np.where(sizes, sizes, 1)) < x.size)


def _jacobian(forward: _Map, x: Array) -> Float[Array, "results inputs"]:
    return jax.jacrev(lambda flat: jnp.ravel(forward(flat.reshape(x.shape))))(x.ravel())


def _keeps_places(closed: ClosedJaxpr, flags: Sequence[bool], size: int) -> bool:
    found = dependents(closed.jaxpr, chosen(closed.jaxpr.invars, flags))
    for eqn in (eqn for eqn in closed.eqns if reads(eqn, found)):
        if eqn.primitive.name in _CALLS:
            fits = _keeps_places(sub_jaxprs(eqn)[0], [is_among(x, found) for x in eqn.invars], size)
        else:
            fits = eqn.primitive.name in _IN_ORDER and math.prod(atom_shape(eqn.outvars[0])) == size
        if not fits:
            return False
    return True
