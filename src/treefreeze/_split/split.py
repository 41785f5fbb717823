"""`split`, and the `Rest` that it returns beside `params`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from treefreeze._regions.picks import Pick, take
from treefreeze._regions.region import Packed
from treefreeze._rules.low_rank import LowRank
from treefreeze._rules.rule import Rule, Via, as_rules
from treefreeze._specs.coerce import SpecLike
from treefreeze._specs.selection import Selection
from treefreeze._split.layout import Layout
from treefreeze._split.limits import limits_of
from treefreeze._split.planning import plan, plan_picks
from treefreeze._split.values import initial_arrays, plain_leaves, with_codes
from treefreeze._tree.containers import register_with_flax
from treefreeze._tree.flatten import Skeleton, flatten
from treefreeze._tree.leaves import is_array
from treefreeze._tree.outline import Outline, SetAside
from treefreeze._types import PyTree


class _Flat(NamedTuple):
    leaves: Sequence[Any]
    skeleton: Skeleton


@jax.tree_util.register_pytree_node_class
class Rest(SetAside):
    """All of a model that is not in `params`: the second result of `split`.

    It is a pytree whose leaves are arrays and frozen parameters, and all else in it is static. So
    it passes through plain `jax.jit`. Pass it as an argument, so that nothing large is baked into
    compiled code. It refers to the model's arrays and copies none, except that of a `quantized`
    leaf it has only the codes and scales.
    """

    __module__ = "treefreeze"
    # Names the leaves whose frozen part a trainer has changed. It is not in the pytree,
    # where it would make a step compile again.
    _altered: Callable[[], Sequence[str]] = tuple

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
                    else jnp.full(p.shape, none, p.dtype)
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

    def log_det(self, params: PyTree) -> Float[Array, ""]:
        """What a sampler of `params` must add to the model's log-density, for the maps of `mapped`.

        It is the log-determinant of their Jacobian `J`; or, for a map that changes shape, half that
        of `J.T @ J`. Tied elements count once. An elementwise map takes linear time.

        Examples:
            >>> params, rest = tfz.split({"rate": 2.0}, via=tfz.mapped("rate", jnp.exp, jnp.log))
            >>> bool(jnp.isclose(rest.log_det(params), jnp.log(2.0)))
            True
        """
        layout = self._layout
        arrays = layout.by_leaf(layout.arrays_of(params))
        leaves = (leaf for leaf in layout.trained if leaf.position in arrays)
        terms = (
            x.form.log_det(layout.rules, layout.sites[x.position], arrays[x.position])
            for x in leaves
        )
        return jnp.asarray(sum(terms))

    # Whichever of these two forms a `Rest` was made from, it gets the other when it needs it.
    @functools.cached_property
    def _layout(self) -> Layout:
        return self._flat.skeleton(self._flat.leaves)

    @functools.cached_property
    def _flat(self) -> _Flat:
        leaves, treedef = flatten(self._layout)
        numbers = set(self._layout.numbers)
        kept = self._layout.kept_leaves()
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


def split(
    model: PyTree,
    *,
    trainable: SpecLike = True,
    frozen: SpecLike = False,
    via: Via = (),
    masters: bool = True,
) -> tuple[PyTree, Rest]:
    """Split a model into the numbers that train, and the rest.

    `combine(params, rest)` gives the model back, and `combined(loss)` is a loss of the two that
    does no work for what is frozen. It works under `jit` and `vmap`, unless a spec depends on
    traced values.

    Args:
        model: Any pytree, such as a dict, an Equinox module or an NNX module.
        trainable: A spec for what to train, among the parameters: a path pattern, a list of them,
            a predicate on leaves, a boolean mask, or a `Spec` such as `path("w") & index[-8:]`.
        frozen: A spec for what to leave out of that.
        via: How parts train: a `Rule`, such as `low_rank` or `tied` gives, or a list of them.
        masters: Hold real leaves narrower than float32 in float32, so that small updates add up.
            The model that `combine` gives keeps its own dtypes.

    Returns:
        `(params, rest)`. `params` has the model's structure, with `None` where nothing trains, a
        `Packed` for a partly selected leaf, and its adapter, such as a `LowRank`, for an adapted
        one. Its leaves are inexact JAX arrays, so Optax, Optimistix and `jax.vmap` take it as it
        is. A shared NNX variable appears once. `rest` is a `Rest`.

    Raises:
        SelectionError: A spec does not fit the model, or leaves nothing to train.
        ValueError: A rule does not fit a leaf, or a starting value breaks it.

    Examples:
        >>> model = {"depth": 2, "table": jnp.ones((100, 4), jnp.bfloat16)}
        >>> params, rest = tfz.split(model, trainable=tfz.index[-8:])
        >>> params["depth"], params["table"].values.shape, params["table"].values.dtype
        (None, (8, 4), dtype('float32'))
        >>> tfz.assert_frozen(model, tfz.combine(params, rest))
    """
    register_with_flax(Packed, LowRank)
    outline = Outline(model)
    layout = plan(outline, trainable, frozen, as_rules(via), masters=masters)
    layout = with_codes(layout, outline.leaves)
    return layout.as_params(initial_arrays(layout, outline.leaves)), Rest(layout)


def split_picks(outline: Outline, picks: Sequence[Pick]) -> tuple[PyTree, Rest]:
    """A split along resolved picks, for the transforms that take and return whole models.

    To them each place of a shared variable is a leaf of its own, and values stay as they are: no
    master is made, and a Python float stays one.
    """
    layout = plan_picks(outline, picks)
    arrays = [take(leaf.pick, outline.leaves[leaf.position]) for leaf in layout.trained]
    return layout.as_params(arrays), Rest(layout)


def layout_of(rest: object) -> Layout:
    if not isinstance(rest, Rest):
        raise TypeError(
            f"Expected the `rest` from `params, rest = split(model)`, not {type(rest).__name__}. "
            "It comes right after `params`."
        )
    return rest._layout


def altered_rest(layout: Layout, names: Callable[[], Sequence[str]]) -> Rest:
    """A `Rest` that can say, if it is asked, which of its leaves differ from the first model's."""
    rest = Rest(layout)
    rest._altered = names
    return rest


def altered_in(rest: Rest) -> Sequence[str]:
    return rest._altered()


def combine_split(params: PyTree, rest: Rest) -> PyTree:
    """`combine`, for the two results of `split`."""
    layout = layout_of(rest)
    return layout.unflatten(plain_leaves(layout, layout.arrays_of(params)))
