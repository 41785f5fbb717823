"""`Rest`: all of a split model but its trained values, as a pytree that passes through `jit`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from treefreeze._elements.composite import Adapted
from treefreeze._halves.partition import combine_halves
from treefreeze._specs.selection import Selection
from treefreeze._split.layout import Layout
from treefreeze._split.rule import Rule
from treefreeze._split.values import dense_leaves, limits_of, model_leaves
from treefreeze._trees.flatten import PyTree, flatten
from treefreeze._trees.leaves import is_array, is_traced
from treefreeze._trees.roles import SetAside
from treefreeze._trees.skeleton import Skeleton


class _Flat(NamedTuple):
    leaves: Sequence[Any]
    skeleton: Skeleton


@jax.tree_util.register_pytree_node_class
class Rest(SetAside):
    """All of a model that is not in `params`: the second result of `split`.

    It is a pytree whose leaves are arrays and frozen parameters, and all else in it is static. So
    it passes through plain `jax.jit`. Pass it as an argument, so that nothing large is baked into
    compiled code. It refers to the model's arrays, and copies none.
    """

    __module__ = "treefreeze"

    def __init__(self, layout: Any) -> None:  # a `Layout`, which is private
        self._layout = layout

    @property
    def bounds(self) -> tuple[PyTree, PyTree]:
        """`(low, high)`: two trees like `params`, which are infinite where there is no bound."""
        layout, limits = self._layout, limits_of(self._layout)

        def side(which: int, none: float) -> PyTree:
            return layout.as_params(
                [
                    limits[p.leaf.position][which]
                    if p.leaf.position in limits
                    else jnp.full(p.shape, none, layout.dtype_in_params(p.leaf))
                    for p in layout.parameters
                ]
            )

        return side(0, -np.inf), side(1, np.inf)

    @property
    def trainable(self) -> Selection:
        """What trains. `split(model, trainable=rest.trainable, via=rest.via)` splits alike."""
        return self._layout.selection()

    @property
    def via(self) -> tuple[Rule, ...]:
        """The rules, with their specs resolved against the model."""
        return self._layout.rules

    # Whichever of these two forms a `Rest` was made from, it gets the other when it needs it.
    @functools.cached_property
    def _layout(self) -> Layout:
        return self._flat.skeleton(self._flat.leaves)

    @functools.cached_property
    def _flat(self) -> _Flat:
        leaves, treedef = flatten(self._layout)
        numbers = set(self._layout.numbers)
        kept = [(p, leaf) for p, leaf in enumerate(self._layout.kept) if leaf is not None]
        traced = [i for i, (p, leaf) in enumerate(kept) if is_array(leaf) or p in numbers]
        # Of the indices and the rules, what is still in NumPy is for the compiler to see.
        traced += [i for i in range(len(kept), len(leaves)) if isinstance(leaves[i], jax.Array)]
        return _Flat([leaves[i] for i in traced], Skeleton(treedef, leaves, traced))

    def tree_flatten(self) -> tuple[Any, Any]:
        return self._flat

    @classmethod
    def tree_unflatten(cls, skeleton: Any, leaves: Any) -> "Rest":
        rest = object.__new__(cls)
        rest._flat = _Flat(leaves, skeleton)
        return rest

    def __reduce__(self) -> Any:
        return Rest, (self._layout,)

    def __repr__(self) -> str:
        layout = self._layout
        return (
            f"<Rest of a model in which {len(layout.trained)} of {len(layout.names)} leaves train>"
        )


def layout_of(rest: Any) -> Layout:
    if not isinstance(rest, Rest):
        raise TypeError(
            f"Expected the `rest` from `params, rest = split(model)`, not {type(rest).__name__}. "
            "It comes right after `params`."
        )
    return rest._layout


def composite_leaves(params: PyTree, rest: Rest) -> list[Any]:
    """The model's leaves, with a `Patched` or an `Adapted` where a block or two factors train."""
    layout = layout_of(rest)
    return model_leaves(layout, layout.arrays_of(params))


def plain_leaves(layout: Layout, arrays: Sequence[Any], *, merge: bool = True) -> list[Any]:
    """The leaves of the model that `combine` gives. Without `merge`, factors are left out."""
    leaves = model_leaves(layout, arrays)
    leaves = dense_leaves([x.base if isinstance(x, Adapted) and not merge else x for x in leaves])
    for leaf in layout.trained:
        # JAX trains a rounded copy of a float64 NumPy array, but the model keeps its dtype.
        values = leaves[leaf.position]
        if is_array(values) and values.dtype != leaf.dtype and not is_traced(values):
            leaves[leaf.position] = np.asarray(values).astype(leaf.dtype)
    return leaves


def combine(*pytrees: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> PyTree:
    """Undo `split` or `partition`. Frozen elements come back bit for bit.

    Args:
        *pytrees: `params` and `rest` from `split`. Or the halves from `partition`, in any order:
            at each place the first leaf that is not `None` wins.
        is_leaf: For halves, subtrees for which this is `True` count as leaves.

    Returns:
        A plain model, with the original's containers and dtypes, and low-rank parts merged. It is
        differentiable in every argument. To differentiate a function of it, `combined` is faster.

    Raises:
        ValueError: The trees do not belong together.

    Examples:
        >>> params, rest = tfz.split(jnp.arange(4.0), trainable=tfz.index[:2])
        >>> tfz.combine(jax.tree.map(lambda x: x + 10, params), rest).tolist()
        [10.0, 11.0, 2.0, 3.0]
    """
    rests = [tree for tree in pytrees if isinstance(tree, Rest)]
    if not rests or len(rests) == len(pytrees) > 1:
        return combine_halves(*pytrees, is_leaf=is_leaf)
    if len(pytrees) != 2:
        raise TypeError("combine takes a `Rest` with the `params` of the same split, and no more.")
    [params] = (tree for tree in pytrees if tree is not rests[0])
    layout = layout_of(rests[0])
    return layout.unflatten(plain_leaves(layout, layout.arrays_of(params)))
