"""The model that the specs of `groups` speak of, found from the `params` that its `init` gets."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

from treefreeze._elements.picks import Pick, packed_shape
from treefreeze._elements.region import Region
from treefreeze._errors import SelectionError, quoted
from treefreeze._halves.packed import Packed
from treefreeze._specs.among import resolve_among
from treefreeze._specs.resolve import concrete
from treefreeze._specs.spec import Spec
from treefreeze._split.layout import Layout, Parameter
from treefreeze._split.low_rank import LowRank
from treefreeze._split.rest import plain_leaves
from treefreeze._trees.flatten import PyTree
from treefreeze._trees.leaves import is_number, shape_of
from treefreeze._trees.outline import Outline

# Optax gives `init` no other way to receive something from outside a chain.
_SPLIT: contextvars.ContextVar[Any] = contextvars.ContextVar("split", default=None)


@contextlib.contextmanager
def initialising(layout: Layout, arrays: list[Any]) -> Iterator[None]:
    """Within this context, `groups` knows the split whose optimiser is being initialised."""
    token = _SPLIT.set((layout, arrays))
    try:
        yield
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
        outline: The model, with `.down` and `.up` under each low-rank leaf.
        members: One for each array of `params`.
        plain: If it has such leaves, the model without their factors, and its split.
    """

    outline: Outline
    members: list[Member]
    plain: tuple[Outline, Layout] | None = None

    def resolve(self, spec: Spec, positions: list[int]) -> list[Pick]:
        """What a spec selects of each leaf of `outline`, if it is asked about some."""
        try:
            return concrete(self.outline, resolve_among(self.outline, spec, positions))
        except SelectionError as error:
            if self.plain is None:
                raise
            # A mask or a `Selection` that was made for the model fits no factors.
            model, layout = self.plain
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
    """What stands in one array of `params` for `pick` of its leaf."""
    factoring = parameter.leaf.factoring
    if not (factoring and isinstance(pick, Region)):
        return pick
    if not factoring.takes_whole_matrices(pick):
        raise SelectionError(
            "A spec of `groups` selects only some elements of a matrix that trains through "
            f"{quoted(parameter.name)}. Select whole matrices, or name the factors."
        )
    return factoring.picks(pick.shape, pick)[1 if parameter.factor == "up" else 0]


def view_of(params: PyTree, layout: Layout | None) -> View:
    """The view for these `params`, from `layout` or else from the split being initialised."""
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
    factors: dict[int, list[Any]] = {}
    for parameter, array in zip(layout.parameters, arrays, strict=True):
        if parameter.factor:
            whole = jax.ShapeDtypeStruct(parameter.full_shape, array.dtype)
            own = array if parameter.pick is True else whole
            factors.setdefault(parameter.leaf.position, []).append(own)
    leaves = [jnp.asarray(x) if type(x) is float else x for x in leaves]
    adaptable = layout.adaptable()
    plain = (Outline(layout.structure.treedef.unflatten(leaves)), layout) if adaptable else None
    # A frozen leaf has its factors too, so that a group for them is empty rather than a typo.
    for position in adaptable:
        leaves[position] = LowRank(*factors.get(position, [leaves[position]] * 2))
    starts = [0]
    for leaf in leaves:
        starts.append(starts[-1] + (2 if isinstance(leaf, LowRank) else 1))
    parameters = [(number, layout.parameters[number]) for number in numbers]
    members = [
        Member(number, starts[p.leaf.position] + (1 if p.factor == "up" else 0), p.pick)
        for number, p in parameters
    ]
    return View(Outline(layout.structure.treedef.unflatten(leaves)), members, plain)


def _numbers(params: PyTree, layout: Layout) -> list[int]:
    """Which of the split's arrays these are. Under `optax.masked` they are only some."""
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
    """An array of which `params` holds a part, or a factor. To ask for its shape is an error."""

    def __init__(self, name: str, dtype: Any, ndim: int | None = None) -> None:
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
