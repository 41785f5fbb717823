"""A function of a model, as a function of its free numbers, with derivatives in NumPy's float64."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from treefreeze._calls.tracing import explain_concretization
from treefreeze._combined.combined import call_combined
from treefreeze._regions.arrays import as_vector
from treefreeze._split.ravel import Unravel
from treefreeze._tree.leaves import on_host
from treefreeze._types import PyTree

Vector = Float[np.ndarray, " _"]
Matrix = Float[np.ndarray, "_ _"]


class VectorFunction:
    """`fun(unravel(vector))`, with all of its result in one real vector.

    Its matrices are built a column at a time, so nothing has an axis for both the model's elements
    and the free numbers.

    Attributes:
        like: The abstract form of the result, before it is flattened.
    """

    def __init__(self, fun: Callable[[Any], PyTree], unravel: Unravel, start: Array) -> None:
        def tree(vector: Array, unravel: Unravel) -> PyTree:
            result = call_combined(fun, unravel._params(vector), unravel._rest, (), {})[0]
            return jax.tree.map(jnp.asarray, result)

        def flat(vector: Array, unravel: Unravel) -> Array:
            parts = [
                as_vector(part).astype(vector.dtype)
                for x in jax.tree.leaves(tree(vector, unravel))
                for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))
            ]
            return jnp.concatenate([jnp.zeros(0, vector.dtype), *parts])

        self._flat, self._unravel, self._dtype = jax.jit(flat), unravel, start.dtype
        self.like = explain_concretization(
            "uncertainty", lambda: jax.eval_shape(tree, start, unravel)
        )
        gradient = jax.grad(lambda vector, unravel: self._flat(vector, unravel).sum())
        self._gradient = jax.jit(gradient)
        self._column, self._hessian_column = (
            jax.jit(functools.partial(_tangent, fun)) for fun in (self._flat, gradient)
        )
        self._row = jax.jit(functools.partial(_cotangent, self._flat))

    def __call__(self, point: Vector) -> Vector:
        return self._run(self._flat, point)

    def gradient(self, point: Vector) -> Vector:
        return self._run(self._gradient, point)

    def jacobian(self, point: Vector) -> Matrix:
        columns = self.columns(point)
        first = next(columns)
        return np.fromiter(itertools.chain([first], columns), (float, (len(first),)), len(point)).T

    def columns(self, point: Vector, unit: float = 1.0) -> Iterator[Vector]:
        """Those of the Jacobian. Another `unit` for the tangents changes only their rounding."""
        try:
            self._run(self._column, point, np.zeros_like(point))
        except TypeError:  # A `custom_vjp`, as in Diffrax's solvers, has no forward mode.
            rows = self._products(self._row, point, np.full(len(self(point)), unit))
            return iter(np.column_stack([*rows]))
        return self._products(self._column, point, np.full(len(point), unit))

    def column(self, point: Vector, index: int) -> Vector:
        return self._run(self._column, point, np.where(np.arange(len(point)) == index, 1.0, 0.0))

    def hessian(self, point: Vector, unit: float = 1.0) -> Matrix:
        # In float32 the curvature in a number such as 1e-19 would overflow, unless it is scaled.
        units = unit * 2.0 ** (np.frexp(point)[1] // 2)
        matrix = np.stack([*self._products(self._hessian_column, point, units)])
        return (matrix + matrix.T) / 2

    def _products(
        self, fun: Callable[..., Array], point: Vector, units: Vector
    ) -> Iterator[Vector]:
        for i, unit in enumerate(units.astype(self._dtype)):
            yield self._run(fun, point, np.where(np.arange(len(units)) == i, unit, 0.0)) / unit

    def _run(self, fun: Callable[..., Array], point: Vector, *others: Vector) -> Vector:
        vector, *arrays = (np.asarray(x, self._dtype) for x in (point, *others))
        return on_host(fun(vector, self._unravel, *arrays)).astype(float)


def _tangent(fun: Callable[..., Array], vector: Array, unravel: Unravel, along: Array) -> Array:
    return jax.jvp(lambda vector: fun(vector, unravel), (vector,), (along,))[1]


def _cotangent(fun: Callable[..., Array], vector: Array, unravel: Unravel, along: Array) -> Array:
    return jax.vjp(lambda vector: fun(vector, unravel), vector)[1](along)[0]
