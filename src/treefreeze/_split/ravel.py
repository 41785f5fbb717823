"""A split as one vector, for optimisers and samplers that want one."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Inexact

from treefreeze._errors import quoted
from treefreeze._regions.arrays import as_vector, mesh_sharding, sharded_like, with_sharding
from treefreeze._regions.picks import flat_indices, take
from treefreeze._rules.rule import Via, element_name
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.resolve import claim_parameters
from treefreeze._split.layout import Layout
from treefreeze._split.split import Rest, layout_of, split
from treefreeze._split.values import model_leaves, without_codes
from treefreeze._tree import leaves
from treefreeze._tree.flatten import flatten
from treefreeze._tree.outline import Outline, Role
from treefreeze._types import Operand, PyTree


@jax.tree_util.register_pytree_node_class
class Unravel:
    """Rebuilds a model from a vector of its free numbers: the second result of `ravel`.

    It is differentiable, hashable and a pytree. Pass it to a jitted function as an argument, and
    other values of the frozen parameters need no new compilation.
    """

    __module__ = "treefreeze"

    def __init__(
        self, rest: Rest, shardings: tuple[NamedSharding | None, ...], parameters: tuple[int, ...]
    ) -> None:
        # Where each array of `params` belongs, and the positions of the model's parameters.
        self._rest, self._shardings, self._parameters = rest, shardings, parameters

    def __call__(self, vector: Any, *, fill: ArrayLike | None = None) -> PyTree:
        """The model, with `vector` in the places of its trainable elements.

        Args:
            vector: One number for each of `names`.
            fill: A number to put in every frozen element of a parameter, in place of its value.
                With 0, a vector of standard errors becomes a tree of them.
        """
        layout, arrays = layout_of(self._rest), self._arrays(vector)
        if fill is not None:
            _check_model_units(layout, "`fill`", layout.derivations)
            kept = without_codes(layout).kept
            layout = layout.keeping(_filled(kept, set(self._parameters), fill))
        return layout.unflatten(model_leaves(layout, arrays))

    def log_det(self, vector: Any) -> Float[Array, ""]:
        """What a sampler of the vector must add to the model's log-density; see `Rest.log_det`."""
        return self._rest.log_det(self._params(vector))

    def _params(self, vector: Any) -> PyTree:
        return layout_of(self._rest).as_params(self._arrays(vector))

    def _arrays(self, vector: Any) -> list[Operand]:
        """The arrays of `params`."""
        parameters, vector = layout_of(self._rest).parameters, jnp.asarray(vector)
        sizes = [math.prod(parameter.shape) for parameter in parameters]
        if vector.shape != (sum(sizes),):
            raise ValueError(
                f"unravel takes a vector of the {sum(sizes)} trainable elements, not an array "
                f"of shape {vector.shape}. For a batch of vectors, use jax.vmap(unravel)."
            )
        vector, arrays = as_vector(vector), []
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        for parameter, span, sharding in zip(parameters, edges, self._shardings, strict=True):
            values, dtype = vector[slice(*span)], parameter.dtype
            values = values if jnp.issubdtype(dtype, jnp.complexfloating) else values.real
            arrays.append(with_sharding(values.astype(dtype).reshape(parameter.shape), sharding))
        return arrays

    @functools.cached_property
    def names(self) -> list[str]:
        """A label for each element of the vector, such as `peaks[1, 0]`."""
        return [
            element_name(parameter.name, parameter.full_shape, index)
            for parameter in layout_of(self._rest).parameters
            for index in flat_indices(parameter.pick, parameter.full_shape)
        ]

    @property
    def bounds(self) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
        """`(low, high)`: two NumPy vectors, as `scipy.optimize.least_squares` takes them."""
        low, high = (
            np.concatenate(
                [np.real(leaves.on_host(x)).astype(float).ravel() for x in flatten(side)[0]]
            )
            for side in self._rest.bounds
        )
        return low, high

    def pack(self, tree: PyTree) -> Inexact[Array, " n"]:
        """The vector of the free elements of a tree like the model, such as a guess or a prior."""
        layout = layout_of(self._rest)
        _check_model_units(layout, "`pack`")
        found, arrays = layout.outline.counterparts(tree, "tree"), []
        for parameter in layout.parameters:
            leaf = found[parameter.leaf.position]
            if leaves.shape_of(leaf) != parameter.full_shape:
                raise ValueError(
                    f"Cannot pack {quoted(parameter.name)}: it is {leaves.describe(leaf)}, and the "
                    f"model's has shape {parameter.full_shape}. Pass a tree like the model."
                )
            arrays.append(jnp.asarray(take(parameter.pick, leaf)))
        return _joined(arrays, [p.dtype for p in layout.parameters])

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._rest,), (self._shardings, self._parameters)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "Unravel":
        return cls(children[0], *static)


def ravel(
    tree: PyTree, *, trainable: SpecLike = True, frozen: SpecLike = False, via: Via = ()
) -> tuple[Inexact[Array, " n"], Unravel]:
    """A model's free numbers as one vector, and a function that rebuilds the model from one.

    It is for solvers and samplers that take one, as SciPy's and BlackJAX's do.

    Args:
        tree: The model: any pytree.
        trainable: A spec for what is free, among the parameters, as in `split`.
        frozen: A spec for what to leave out of that.
        via: A `Rule`, such as `tied` or `bounded` gives, or a list of them.

    Returns:
        `(vector, unravel)`. The vector's dtype is wide enough for every trainable leaf, and the
        `Unravel` casts each back.

    Examples:
        >>> model = {"offset": 0.5, "peaks": jnp.array([[1.0, 2.0], [3.0, 4.0]])}
        >>> vector, unravel = tfz.ravel(model, frozen=tfz.index[:, 1])
        >>> dict(zip(unravel.names, vector.tolist()))
        {'offset': 0.5, 'peaks[0, 0]': 1.0, 'peaks[1, 0]': 3.0}
        >>> unravel(10 * vector)["peaks"].tolist()
        [[10.0, 2.0], [30.0, 4.0]]
    """
    params, rest = split(tree, trainable=trainable, frozen=frozen, via=via, masters=False)
    arrays = flatten(params)[0]
    outline = Outline(tree)
    claim_parameters(outline, as_spec(trainable))
    parameters = (p for p, role in enumerate(outline.roles) if role is Role.PARAMETER)
    unravel = Unravel(rest, tuple(map(mesh_sharding, arrays)), tuple(parameters))
    return _joined(arrays, [array.dtype for array in arrays]), unravel


def _joined(arrays: Sequence[Operand], own_dtypes: Sequence[DTypeLike]) -> Inexact[Array, " n"]:
    dtypes = {*own_dtypes, *(x.dtype for x in arrays if leaves.is_inexact_array(x))}
    if len(dtypes) > 1:  # float32 holds each narrower float, and JAX cannot promote float8
        dtypes = {dtype if dtype.itemsize >= 4 else np.dtype(np.float32) for dtype in dtypes}
    dtype = functools.reduce(np.promote_types, dtypes)
    return jnp.concatenate([as_vector(array).astype(dtype) for array in arrays])


def _check_model_units(layout: Layout, what: str, derivations: Sequence[Any] = ()) -> None:
    kinds = [(leaf.position, leaf.form.kind) for leaf in layout.trained if leaf.form.kind]
    for position, kind in (*kinds, *((x.position, "derived") for x in derivations)):
        raise ValueError(
            f"{what} needs a vector that holds the model's own values, but "
            f"{quoted(layout.names[position])} is under {kind}.\n  Call `ravel` again without that "
            "rule. For standard errors under any rule, use `uncertainty`."
        )


def _filled(kept: list[Any], parameters: set[int], fill: ArrayLike) -> list[ArrayLike | None]:
    def filled(leaf: Any) -> Any:
        if leaves.is_number(leaf):
            return fill if leaves.is_traced(fill) else type(leaf)(fill)
        return sharded_like(leaf, jnp.full(leaf.shape, fill, jnp.result_type(leaf)))

    return [filled(x) if p in parameters and x is not None else x for p, x in enumerate(kept)]
