"""The trainable elements as one vector, for optimisers and samplers that want one."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Inexact

from treefreeze._elements.picks import Pick, take
from treefreeze._elements.region import Region
from treefreeze._halves.packed import Packed, Remainder
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.resolve import concrete, resolve_trainable
from treefreeze._trees.flatten import PyTree
from treefreeze._trees.leaves import is_traced
from treefreeze._trees.outline import Outline


class Unravel:
    """Rebuilds the whole tree from a vector of its trainable elements. It is differentiable."""

    def __init__(self, outline: Outline, picks: list[Pick]) -> None:
        self._outline = outline
        self._picks = {position: pick for position, pick in enumerate(picks) if pick is not False}
        self._shapes = [
            pick.packed_shape if isinstance(pick, Region) else np.shape(outline.leaves[position])
            for position, pick in self._picks.items()
        ]
        sizes = (int(np.prod(shape)) for shape in self._shapes)
        self._edges = list(itertools.accumulate(sizes, initial=0))

    @functools.cached_property
    def names(self) -> list[str]:
        """A label for each element of the vector, such as `peaks[1, 0]`."""
        labels = []
        for position, pick in self._picks.items():
            name, shape = self._outline.names[position], np.shape(self._outline.leaves[position])
            if not shape:
                labels.append(name)
                continue
            lines = [np.broadcast_to(line, shape) for line in np.indices(shape, sparse=True)]
            lines = [take(pick, line) for line in lines]
            labels += [
                f"{name}{list(at)}" for at in zip(*(x.ravel().tolist() for x in lines), strict=True)
            ]
        return labels

    def __call__(self, vector: Any) -> PyTree:
        """The tree, with `vector` in the places of its trainable elements."""
        vector = _replicated(jnp.asarray(vector))
        if vector.shape != (self._edges[-1],):
            raise ValueError(
                f"unravel takes a vector of the {self._edges[-1]} trainable elements, not an array "
                f"of shape {vector.shape}. For a batch of vectors, use jax.vmap(unravel)."
            )
        leaves = list(self._outline.leaves)
        spans = itertools.pairwise(self._edges)
        for (position, pick), shape, span in zip(
            self._picks.items(), self._shapes, spans, strict=True
        ):
            leaf, values = leaves[position], vector[slice(*span)].reshape(shape)
            values = (values if jnp.iscomplexobj(leaf) else values.real).astype(
                jnp.result_type(leaf)
            )
            if isinstance(pick, Region):
                leaves[position] = Remainder(leaf, pick).fill(Packed(values))
            else:
                leaves[position] = _laid_out_like(leaf, values)
        return self._outline.treedef.unflatten(leaves)


def ravel(
    tree: PyTree, *, trainable: SpecLike = True, frozen: SpecLike = False
) -> tuple[Inexact[Array, " n"], Unravel]:
    """The trainable elements as one vector, and a function that rebuilds the tree from one.

    The vector's dtype is wide enough for every trainable leaf, and `unravel` casts each back. A
    Hessian through `unravel` has the free elements only, as standard errors need.

    Returns:
        `(vector, unravel)`. `unravel.names` labels each element of the vector.

    Examples:
        >>> model = {"offset": 0.5, "peaks": jnp.array([[1.0, 2.0], [3.0, 4.0]])}
        >>> vector, unravel = tfz.ravel(model, frozen=tfz.index[:, 1])
        >>> dict(zip(unravel.names, vector.tolist()))
        {'offset': 0.5, 'peaks[0, 0]': 1.0, 'peaks[1, 0]': 3.0}
        >>> unravel(10 * vector)["peaks"].tolist()
        [[10.0, 2.0], [30.0, 4.0]]
    """
    outline = Outline(tree)
    picks = concrete(outline, resolve_trainable(outline, trainable, frozen))
    parts = [
        _replicated(jnp.asarray(take(pick, leaf)))
        for leaf, pick in zip(outline.leaves, picks, strict=True)
        if pick is not False
    ]
    dtypes = {part.dtype for part in parts}
    if len(dtypes) > 1:  # float32 holds each narrower float, and JAX cannot promote float8
        dtypes = {dtype if dtype.itemsize >= 4 else np.dtype(np.float32) for dtype in dtypes}
    dtype = functools.reduce(np.promote_types, dtypes)
    return jnp.concatenate([part.astype(dtype).ravel() for part in parts]), Unravel(outline, picks)


def _replicated(array: Any) -> Any:
    """On Explicit mesh axes, JAX reshapes and concatenates only what is not sharded."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.P()))


def _laid_out_like(leaf: Any, values: Any) -> Any:
    if not isinstance(leaf, jax.Array) or jax.typeof(leaf).sharding.mesh.empty:
        return values
    if is_traced(leaf):
        sharding = jax.typeof(leaf).sharding
        return jax.sharding.reshard(values, sharding) if any(sharding.spec) else values
    return jax.device_put(values, leaf.sharding)
