"""`groups`: a different optimiser for each part of a model."""

import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from treefreeze._errors import SelectionError, listed, quoted
from treefreeze._optim import compat
from treefreeze._optim.compat import Optimizer, with_extra_args
from treefreeze._optim.masks import warn_of_masks
from treefreeze._regions.arrays import sharded_like
from treefreeze._regions.picks import (
    Pick,
    difference,
    intersection,
    nonempty,
    packed_shape,
    put,
    take,
    within,
)
from treefreeze._regions.region import Block, Packed, Points, Region
from treefreeze._rules.codes import unexpanded
from treefreeze._rules.low_rank import LowRank
from treefreeze._rules.rule import governed_by
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.resolve import concrete, resolve_among
from treefreeze._specs.spec import Spec
from treefreeze._split.layout import Layout, Parameter
from treefreeze._split.split import Rest, layout_of
from treefreeze._split.values import plain_leaves, take_sharded
from treefreeze._tree.containers import register_with_flax
from treefreeze._tree.leaves import is_number, shape_of
from treefreeze._tree.outline import Outline
from treefreeze._types import Operand, PyTree

# Optax gives `init` no other way to receive something from outside a chain.
_SPLIT: contextvars.ContextVar[Any] = contextvars.ContextVar("split", default=None)


def init_for_split(optimizer: compat.Transformation, layout: Layout, params: PyTree) -> PyTree:
    """An optimiser's initial state. Any `groups` in it learn the split that `params` come from."""
    warn_of_masks(optimizer, params, layout.parameters)
    token = _SPLIT.set((layout, jax.tree.leaves(params)))
    try:
        return compat.init(optimizer, params)
    finally:
        _SPLIT.reset(token)


class Member(NamedTuple):
    """One array of `params`.

    Attributes:
        number: Its place among the arrays of the whole split. An outer mask may hide some.
        position: The position of the view's leaf that it comes from.
        pick: What it holds of that leaf.
    """

    number: int
    position: int
    pick: Pick


class View(NamedTuple):
    """What the specs of `groups` are resolved against.

    Attributes:
        outline: The model, with its adapter in the place of each adapted leaf.
        members: One for each array of `params`.
        layout: The split, if it is known.
        plain: If the model has adapters, the same without them.
    """

    outline: Outline
    members: list[Member]
    layout: Layout | None = None
    plain: Outline | None = None

    def resolve(self, spec: Spec, positions: list[int]) -> list[Pick]:
        """What a spec selects of each leaf of `outline`, if it is asked about some."""
        try:
            return concrete(self.outline, resolve_among(self.outline, spec, positions))
        except SelectionError as error:
            model, layout = self.plain, self.layout
            if model is None or layout is None:
                raise
            # A mask or a `Selection` that was made for the model fits no adapter.
            wanted = set(positions)
            asked = [member for member in self.members if member.position in wanted]
            leaves = sorted({layout.parameters[m.number].leaf.position for m in asked})
            try:
                picks = concrete(model, resolve_among(model, spec, leaves))
            except SelectionError:
                raise error from None
        result: list[Pick] = [False] * len(self.outline.leaves)
        for number, position, _ in asked:
            parameter = layout.parameters[number]
            result[position] = _of_parameter(picks[parameter.leaf.position], parameter)
        return result


def _of_parameter(pick: Pick, parameter: Parameter) -> Pick:
    """The part of one array of `params` that stands for `pick` of its leaf."""
    if not isinstance(pick, Region):
        return pick
    if (share := parameter.leaf.form.share(pick, parameter.full_shape)) is None:
        raise SelectionError(
            f"A spec of `groups` selects only some elements of a layer that trains through "
            f"{quoted(parameter.name)}, under {parameter.leaf.form.kind}. Select whole layers, or "
            "name the arrays of an adapter."
        )
    return share


def view_of(params: PyTree, layout: Layout | None) -> View:
    """The `View` of the model behind `params`, from `layout` or the split being initialised."""
    layout, arrays = (layout, None) if layout else _SPLIT.get() or (None, None)
    if layout is None:
        return _bare_view(params)
    numbers = _numbers(params, layout)
    if arrays is None:
        given = dict(zip(numbers, jax.tree.leaves(params), strict=True))
        arrays = [
            given[i] if i in given else jnp.zeros(parameter.shape)
            for i, parameter in enumerate(layout.parameters)
        ]
    leaves = plain_leaves(layout, arrays, merge=False)
    leaves = [jnp.asarray(x) if type(x) is float else unexpanded(x) for x in leaves]
    nodes = _adapters(layout, arrays, leaves)
    plain = Outline(layout.outline.treedef.unflatten(leaves)) if nodes else None
    sizes = [len(jax.tree.leaves(nodes[p])) if p in nodes else 1 for p in range(len(leaves))]
    starts = list(itertools.accumulate(sizes, initial=0))
    members = [
        Member(number, starts[position] + i, layout.parameters[number].pick)
        for position, own in layout.by_leaf(range(len(arrays))).items()
        for i, number in enumerate(own)
    ]
    tree = layout.outline.treedef.unflatten(nodes.get(p, x) for p, x in enumerate(leaves))
    return View(Outline(tree), [members[number] for number in numbers], layout, plain)


def _adapters(layout: Layout, arrays: Sequence[Any], leaves: Sequence[Any]) -> dict[int, PyTree]:
    """By position, the node of each leaf that has an adapter, with arrays for all of its layers."""
    # A frozen leaf has one too, so that a group for its arrays is empty rather than a typo.
    nodes = {
        position: rule._stand_in(leaves[position])
        for rule in layout.rules
        for position in governed_by(rule, layout.outline.shapes).keys() - layout.sites.keys()
    }
    wholes = layout.by_leaf(
        [
            array if p.pick is True else jax.ShapeDtypeStruct(p.full_shape, array.dtype)
            for p, array in zip(layout.parameters, arrays, strict=True)
        ]
    )
    for leaf in layout.trained:
        if leaf.form.keeps_base:
            nodes[leaf.position] = leaf.form.node(wholes[leaf.position], True)
    firsts = enumerate(map(layout.outline.first, range(len(leaves))))
    return {p: nodes[first] for p, first in firsts if nodes.get(first) is not None}


def _numbers(params: PyTree, layout: Layout) -> list[int]:
    """The index of each leaf of `params` in the whole split. `optax.masked` passes only some."""
    found = Outline(params)
    numbers: list[Any] = list(range(len(layout.parameters)))
    if len(found.leaves) != len(numbers):
        whole = Outline(layout.as_params(numbers))
        numbers = list(map(dict(zip(whole.names, numbers, strict=True)).get, found.names))
    for name, leaf, number in zip(found.names, found.leaves, numbers, strict=True):
        parameter = None if number is None else layout.parameters[number]
        if not parameter or shape_of(leaf) != packed_shape(parameter.pick, parameter.full_shape):
            raise ValueError(
                f"groups cannot tell which elements of the model {quoted(name)} holds.\n  Give it "
                "the `params` that belong to its `rest`, and do not put it inside a "
                "transformation that reshapes them, or in a group with part of an array."
            )
    return numbers


class _Unknown(jax.ShapeDtypeStruct):
    """Stands for a leaf of which `params` holds only a part. To ask for its shape is an error."""

    def __init__(self, name: str, dtype: DTypeLike, ndim: int | None = None) -> None:
        vars(self).update(name=name, known_dtype=dtype, known_ndim=ndim)

    def _refuse(self) -> NoReturn:
        raise SelectionError(
            f"A spec of `groups` looks at the shape or the elements of {quoted(vars(self)['name'])}"
            ", and `params` does not say which part of the model's leaf it holds.\n  Pass the "
            "split's `rest` too: groups({...}, rest)."
        )

    dtype = property(lambda self: vars(self)["known_dtype"])  # pyright: ignore
    ndim = property(lambda self: vars(self)["known_ndim"] or self._refuse())  # pyright: ignore
    shape = size = property(_refuse)  # pyright: ignore


def _bare_view(params: PyTree) -> View:
    """The `View` that can be had from `params` alone, without its `Rest`."""
    # Holes count as leaves, so that a group may name what is frozen.
    outline = Outline(params, lambda x: x is None or isinstance(x, Packed | LowRank))

    def stand_in(name: str, leaf: Any) -> Any:
        if isinstance(leaf, Packed):
            return _Unknown(name, leaf.values.dtype)
        if isinstance(leaf, LowRank) and leaf.down.ndim > 2:
            return LowRank(*[_Unknown(name, leaf.down.dtype, leaf.down.ndim)] * 2)
        return jnp.asarray(leaf) if is_number(leaf) else leaf

    tree = outline.treedef.unflatten(map(stand_in, outline.names, outline.leaves))
    view = Outline(tree, lambda x: x is None)
    positions = [position for position, leaf in enumerate(view.leaves) if leaf is not None]
    return View(view, [Member(number, position, True) for number, position in enumerate(positions)])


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

        def merged(pick: Pick, array: Operand) -> Operand:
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
    """Give each part of a model an optimiser of its own, as for another learning rate.

    Each trained element goes to the first group that selects it, so two groups may share an array.
    Specs speak of the model: a partly trained leaf has its own name, shape and axes, an adapter's
    arrays are under its leaf's name, as `.down` and `.up` are, and a tie follows its first place. A
    group may be empty because its leaves are frozen.

    Args:
        optimizers: A dict from specs to Optax optimisers, or a list of such pairs. `True` as the
            last spec takes all that is left.
        rest: The `rest` from `split`. It is needed only in a loop of your own, when a spec looks
            at the shape or elements of a packed leaf, or at the layers of an `adapted` one.
            `Trainer` and `filter_optimizer` supply it.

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
        view, states = view_of(params, layout), []
        memberships = _assign(specs, view)
        for inner, members in zip(inners, memberships, strict=True):
            share = members.share(params, take_sharded)
            if view.layout:
                pairs = zip(members.numbers, members.wholes, strict=True)
                own = [view.layout.parameters[n] for n, whole in pairs if whole is not False]
                warn_of_masks(inner, share, own)
            states.append(inner.init(share))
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
        for number, position, held in members:
            taken = intersection(left.get(position, False), offered[position])
            if layout := view.layout:
                own = layout.parameters[number]
                if own.name == layout.names[own.leaf.position]:  # The spec speaks of that leaf.
                    taken = _of_parameter(taken, own)
            if taken is not False:
                left[position] = difference(left[position], taken)
            picks.append(within(held, taken))
        left = nonempty(left)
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
    """Optax's extra arguments for one group, with the other groups' parameters held constant."""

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
