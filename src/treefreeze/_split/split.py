"""`split`: a model as its trainable values, and the rest."""

from collections.abc import Sequence

from treefreeze._elements.picks import Pick, take
from treefreeze._halves.packed import Packed
from treefreeze._specs.coerce import SpecLike
from treefreeze._split.low_rank import LowRank
from treefreeze._split.planning import plan, plan_picks
from treefreeze._split.rest import Rest
from treefreeze._split.rule import Via, as_rules
from treefreeze._split.values import initial_arrays
from treefreeze._trees.containers import register_with_flax
from treefreeze._trees.flatten import PyTree
from treefreeze._trees.outline import Outline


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
        via: How parts train: a rule from `low_rank`, `tied`, `bounded` or `mapped`, or a list.
        masters: Hold real leaves narrower than float32 in float32, so that small updates add up.
            The model that `combine` gives keeps its own dtypes.

    Returns:
        `(params, rest)`. `params` has the model's structure, with `None` where nothing trains, a
        `Packed` for a partly selected leaf and a `LowRank` for an adapted one. Its leaves are
        inexact JAX arrays, so Optax, Optimistix and `jax.vmap` take it as it is. A shared NNX
        variable appears once. `rest` is a `Rest`.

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
    return layout.as_params(initial_arrays(layout, outline.leaves)), Rest(layout)


def split_picks(outline: Outline, picks: Sequence[Pick]) -> tuple[PyTree, Rest]:
    """A split along resolved picks, for the transforms that take and return whole models.

    To them each place of a shared variable is a leaf of its own, and values stay as they are: no
    master is made, and a Python float stays one.
    """
    layout = plan_picks(outline, picks)
    arrays = [take(leaf.pick, outline.leaves[leaf.position]) for leaf in layout.trained]
    return layout.as_params(arrays), Rest(layout)
