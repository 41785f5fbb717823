"""`groups`: a different optimiser for each part of a model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from treefreeze._elements.bits import sharded_like
from treefreeze._elements.picks import Pick, difference, intersection, put, take, within
from treefreeze._elements.region import Block, Points, Region
from treefreeze._errors import SelectionError, listed, quoted
from treefreeze._halves.packed import Packed
from treefreeze._optimizers.calling import Optimizer, with_extra_args
from treefreeze._optimizers.view import View, view_of
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.spec import Spec
from treefreeze._split.low_rank import LowRank
from treefreeze._split.rest import Rest, layout_of
from treefreeze._split.values import packed
from treefreeze._trees.containers import register_with_flax
from treefreeze._trees.flatten import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Membership:
    """What one group has of each array of `params`. Its indices pass through `jit` as arguments.

    Attributes:
        regions: Its part of each array that it shares with another group.
        wholes: For each array, whether it has all or none of it; or `None` for a part.
        numbers: For each array, its place among those of the whole split.
    """

    regions: tuple[Any, ...]
    wholes: tuple[bool | None, ...] = dataclasses.field(metadata={"static": True})
    numbers: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def picks(self) -> list[Pick]:
        regions = iter(self.regions)
        return [next(regions) if whole is None else whole for whole in self.wholes]

    def share(self, tree: PyTree, pack: Callable[[Any, Any], Any] = take) -> PyTree:
        """A tree like `params`, with only this group's elements."""
        arrays, treedef = jax.tree.flatten(tree)
        if len(arrays) != len(self.wholes):
            raise ValueError(
                f"groups was initialised on {len(self.wholes)} arrays, and now has {len(arrays)}. "
                "Pass gradients and parameters that are like the `params` that `init` got."
            )
        pairs = zip(self.picks(), arrays, strict=True)
        return treedef.unflatten(optax.MaskedNode() if p is False else pack(p, x) for p, x in pairs)

    def merge(self, share: PyTree, tree: PyTree) -> PyTree:
        """`tree`, with this group's elements taken from what `share` made."""
        arrays, treedef = jax.tree.flatten(tree)
        own = iter(jax.tree.leaves(share))

        def merged(pick: Pick, array: Any) -> Any:
            if isinstance(pick, Region):
                return put(pick, array, next(own).astype(array.dtype))
            return next(own) if pick else array

        return treedef.unflatten(map(merged, self.picks(), arrays))


class GroupsState(NamedTuple):
    """The state of `groups`: each group's optimiser's, and its elements."""

    inner_states: tuple[optax.OptState, ...]
    memberships: tuple[Membership, ...]


def groups(
    optimizers: Mapping[Any, Optimizer | Any] | Sequence[tuple[SpecLike, Optimizer | Any]],
    rest: Rest | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Give each part of a model an optimiser of its own, such as another rate or no decay.

    Each trained element goes to the first group that selects it, so two groups may share an array.
    Specs speak of the model: a partly trained leaf has its own name, shape and axes, a low-rank
    leaf's factors are `.down` and `.up` under its name, and a tie follows its first place. A group
    may be empty because its leaves are frozen.

    Args:
        optimizers: A dict from specs to Optax optimisers, or a list of such pairs. `True` as the
            last spec takes all that is left.
        rest: The `rest` from `split`. It is needed only in a loop of your own, when a spec looks
            at the shape or elements of a packed leaf. `Trainer` and `filter_optimizer` supply it.

    Returns:
        An Optax transformation, which chains like any other.

    Raises:
        SelectionError: From its `init`, if a trained element is in no group.

    Examples:
        >>> vectors = tfz.leaf(lambda x: x.ndim < 2)
        >>> optimizer = tfz.groups({vectors: optax.sgd(1.0), True: optax.sgd(0.5)})
        >>> params = {"b": jnp.ones(1), "w": jnp.ones((1, 1))}
        >>> updates, _ = optimizer.update(params, optimizer.init(params))
        >>> updates["b"].tolist(), updates["w"].tolist()
        ([-1.0], [[-0.5]])
    """
    pairs = list(optimizers.items() if isinstance(optimizers, Mapping) else optimizers)
    if not pairs or not all(type(pair) in (tuple, list) and len(pair) == 2 for pair in pairs):
        raise TypeError("groups takes {spec: optimizer, ...}, or a list of (spec, optimizer).")
    if any(spec is True for spec, _ in pairs[:-1]):
        raise ValueError("In groups, True takes all that is left, so it must come last.")
    specs = [as_spec(spec) for spec, _ in pairs]
    inners = [with_extra_args(optimizer) for _, optimizer in pairs]
    layout = None if rest is None else layout_of(rest)

    def init(params: PyTree) -> Any:
        register_with_flax(Membership, Block, Points, Packed, LowRank)
        memberships = _assign(specs, view_of(params, layout))
        shares = (membership.share(params, packed) for membership in memberships)
        states = (inner.init(share) for inner, share in zip(inners, shares, strict=True))
        return GroupsState(tuple(states), memberships)

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any) -> Any:
        result, states = jax.tree.map(lambda x: sharded_like(x, jnp.zeros_like(x)), updates), []
        for inner, own, members in zip(inners, *state, strict=True):
            share = None if params is None else members.share(params)
            extras = _for_share(members, params, extra_args)
            steps, own = inner.update(members.share(updates), own, share, **extras)
            result = members.merge(steps, result)
            states.append(own)
        return result, GroupsState(tuple(states), state.memberships)

    return optax.GradientTransformationExtraArgs(init, update)


def _assign(specs: list[Spec], view: View) -> tuple[Membership, ...]:
    members = view.members
    left: dict[int, Any] = {member.position: member.pick for member in members}
    numbers, memberships = tuple(member.number for member in members), []
    for spec in specs:
        offered = view.resolve(spec, sorted(left))
        picks = []
        for _, position, held in members:
            taken = intersection(left.get(position, False), offered[position])
            if taken is not False:
                left[position] = difference(left[position], taken)
            picks.append(within(held, taken))
        left = {position: pick for position, pick in left.items() if pick is not False}
        regions = tuple(pick.on_device() for pick in picks if isinstance(pick, Region))
        wholes = tuple(None if isinstance(pick, Region) else pick for pick in picks)
        memberships.append(Membership(regions, wholes, numbers))
    if left:
        names = [
            (f"{pick.size:,} elements of " if isinstance(pick, Region) else "")
            + quoted(view.outline.names[position])
            for position, pick in left.items()
        ]
        raise SelectionError(
            f"No group selects {listed(names)}.\n  Add a last group, `True: optimizer`, for all "
            "that is left; or freeze it."
        )
    return tuple(memberships)


def _for_share(members: Membership, params: PyTree, extras: dict[str, Any]) -> dict[str, Any]:
    """Optax's extra arguments, as they are for one group while the others stand still."""

    def of_share(function: Callable[..., Any], gives_gradient: bool) -> Callable[..., Any]:
        @functools.wraps(function)  # Optax reads the signature to decide what to pass on
        def restricted(share: PyTree, /, *args: Any, **kwargs: Any) -> Any:
            result = function(members.merge(share, params), *args, **kwargs)
            return members.share(result) if gives_gradient else result

        return restricted

    result = dict(extras)
    for name in extras.keys() & {"value_fn", "obj_fn", "grad_fn"}:
        result[name] = of_share(extras[name], gives_gradient=name == "grad_fn")
    if extras.get("grad") is not None:
        result["grad"] = members.share(extras["grad"])
    return result
