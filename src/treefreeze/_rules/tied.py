"""Elements that hold the same value."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from treefreeze._errors import listed, quoted
from treefreeze._regions.arrays import as_vector
from treefreeze._regions.picks import (
    Pick,
    Picks,
    difference,
    flat_indices,
    from_flat_indices,
    intersection,
    nonempty,
    packed_shape,
    union_by_leaf,
)
from treefreeze._regions.region import Points
from treefreeze._rules.rule import Plan, Rule
from treefreeze._specs.coerce import SpecLike, as_spec
from treefreeze._specs.order import Positions, is_ascending, squeezed
from treefreeze._specs.reach import Reach
from treefreeze._tree.leaves import at_least_float32
from treefreeze._types import Operand, Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TiedRule(Rule):
    _kind: ClassVar[str] = "tied"

    scalar: bool

    def _plan(self, plan: Plan, index: int) -> None:
        for position in plan.governed[index]:
            for other, computed in plan.computing.get(position, ()):
                if intersection(computed, plan.governed[index][position]) is not False:
                    remedy = "Take one spec from the other with `-`, or derive each member."
                    plan.refuse_overlap(self, plan.rules[other], position, remedy)

    def _label(self) -> str:
        return "tied(scalar)" if self.scalar else "tied"

    def _settings(self) -> str:
        if self.scalar:
            return ", scalar"
        # Files know a tie by the sets that it reaches, and take those as paired in ascending order.
        reaches: Any = self._specs
        groups = [x for x in _paired(self, reaches) if any(part.order is not None for part in x)]
        if not groups:
            return ""
        offsets = _offsets(reaches[0].shapes)
        classes = np.stack(_first_of_each_class(_links(groups, offsets)))
        ascending = [[part._replace(order=None) for part in parts] for parts in groups]
        fits = all(len({math.prod(part.shape) for part in parts}) == 1 for parts in ascending)
        if fits and np.array_equal(classes, _first_of_each_class(_links(ascending, offsets))):
            return ""
        return f", order {zlib.crc32(classes.astype('<i8').tobytes()):08x}"


def tied(*specs: SpecLike, scalar: bool = False) -> Rule:
    """Make parts of a model hold the same values, which must start equal.

    `params` holds each value once, at its first place, and its gradients add up. To name any
    member in `trainable` trains them all, and to name any in `frozen` freezes them all. Ties
    that share elements merge into one.

    Args:
        *specs: Two or more parts of equal shapes, which are tied leaf by leaf in tree order, and
            element by element. Axes of length 1 do not count. `index[...]` gives its elements in
            NumPy's shape and order, and `&` and `-` keep the order of what remains. A mask, a
            `Selection` and a `|` within one leaf give theirs in row-major order.
        scalar: Make all the elements of one or more specs a single number instead.

    Returns:
        A rule, to pass as `via=`.

    Examples:
        >>> params, rest = tfz.split({"a": 1.0, "b": 1.0}, via=tfz.tied("a", "b"))
        >>> params["b"] is None
        True
        >>> float(jax.grad(tfz.combined(lambda m: m["a"] + 2 * m["b"]))(params, rest)["a"])
        3.0
        >>> mirror = tfz.tied(tfz.index[:2], tfz.index[:-3:-1])
        >>> vector, unravel = tfz.ravel(jnp.ones(4), via=mirror)
        >>> unravel(jnp.array([1.0, 2.0])).tolist()
        [1.0, 2.0, 2.0, 1.0]
    """
    if len(specs) < (1 if scalar else 2):
        raise ValueError(
            'tied needs two or more specs, each as its own argument: tied("a", "b"). To make all '
            "the elements of one spec a single number, pass scalar=True."
        )
    return TiedRule(tuple(map(as_spec, specs)), scalar)


class Sources(NamedTuple):
    """Where a leaf with tied elements gets its trained values.

    Attributes:
        positions: The leaves whose free values it reads, end to end.
        index: For each trained element, its place among those. `None` if it reads all in order.
    """

    positions: tuple[int, ...]
    index: Any

    def read(self, free: Mapping[int, Operand], dtype: DTypeLike) -> Operand:
        if self.index is None:
            return free[self.positions[0]]
        # The gradients of many followers add up here, and in bfloat16 a sum of ones stops at 256.
        wide = at_least_float32(dtype)
        joined = jnp.concatenate([as_vector(free[p]).astype(wide) for p in self.positions])
        return joined[self.index].astype(dtype)


class _Part(NamedTuple):
    """What one spec of a tie selects of one leaf.

    Attributes:
        position: The leaf's position.
        leaf_shape: Its shape.
        pick: The elements.
        order: Those in NumPy's shape and order, if that is not the packed form.
    """

    position: int
    leaf_shape: Shape
    pick: Pick
    order: Positions | None = None

    @property
    def packed(self) -> Shape:
        return squeezed(packed_shape(self.pick, self.leaf_shape))

    @property
    def shape(self) -> Shape:
        return self.packed if self.order is None else squeezed(self.order.shape)

    def flat(self) -> np.ndarray:
        """The row-major positions of the elements, in the order in which they are paired."""
        if self.order is None:
            return flat_indices(self.pick, self.leaf_shape)
        return self.order.ravel()

    def shapes_that_fit(self) -> frozenset[Shape] | None:
        """What it may be paired as. `None` for scattered elements, which fit any of their size."""
        is_list = len(self.shape) == 1 and len(self.packed) > 1
        ascends = self.order is None or is_ascending(self.order)
        if is_list or (isinstance(self.pick, Points) and (ascends or len(self.shape) == 1)):
            return None
        return frozenset({self.shape, self.packed} if ascends else {self.shape})


def _paired(rule: Rule, reaches: Sequence[Reach]) -> Iterator[tuple[_Part, ...]]:
    """The parts that a tie pairs element by element: one from each spec, leaf by leaf."""
    members = [
        [_Part(p, own.shapes[p] or (), pick, own.order(p)) for p, pick in own.picks.items()]
        for own in reaches
    ]
    if len(set(map(len, members))) > 1:
        raise _unequal(rule, members, reaches[0].names)
    for parts in zip(*members, strict=True):
        fitting = [x for part in parts if (x := part.shapes_that_fit()) is not None]
        sizes = {math.prod(part.shape) for part in parts}
        if len(sizes) > 1 or (fitting and not frozenset.intersection(*fitting)):
            raise _unequal(rule, [[part] for part in parts], reaches[0].names)
        yield parts


def _unequal(rule: Rule, members: list[list[_Part]], names: Sequence[str]) -> ValueError:
    shown = (
        listed([f"{part.shape} of {quoted(names[part.position])}" for part in parts], 3)
        for parts in members
    )
    return ValueError(
        f"{rule!r} needs parts of equal shapes, but has "
        f"{' against '.join(text or 'nothing' for text in shown)}.\n  Select alike in each "
        "spec, or pass scalar=True to make all of their elements one number."
    )


def _offsets(shapes: Sequence[Any]) -> np.ndarray:
    """The number of each leaf's first element, counting through the whole model in tree order."""
    return np.cumsum([0, *(math.prod(shape or ()) for shape in shapes)])


def _links(groups: Iterable[Sequence[_Part]], offsets: np.ndarray) -> np.ndarray:
    """Two rows, with the numbers of the elements that these groups of parts pair."""
    links = [np.zeros((2, 0), np.intp)]
    for parts in groups:
        first, *others = (offsets[part.position] + part.flat() for part in parts)
        links += [np.stack([first, other]) for other in others]
    return np.concatenate(links, axis=1)


class Ties:
    """Which elements of a model follow which earlier ones, once all ties are merged.

    Whole leaves of one shape are tied by position, which costs nothing for each element. The first
    of them, their leader, stands for them all in the other ties, whose elements are numbered.
    """

    def __init__(
        self, rules: Sequence[tuple[TiedRule, Sequence[Reach]]], shapes: Sequence[Any]
    ) -> None:
        self._shapes, self._offsets = shapes, _offsets(shapes if rules else ())
        wholes, groups = [], []
        for parts in (x for rule, own in rules if not rule.scalar for x in _paired(rule, own)):
            is_whole = all(part.pick is True and part.order is None for part in parts)
            if is_whole and len({part.leaf_shape for part in parts}) == 1:
                wholes += [(parts[0].position, part.position) for part in parts[1:]]
            else:
                groups.append(parts)
        leaves, leaders = _first_of_each_class(np.array(wholes, np.intp).reshape(-1, 2).T)
        self._leaders = dict(zip(leaves.tolist(), leaders.tolist(), strict=True))
        self._led: dict[int, list[int]] = {}
        for position, leader in self._leaders.items():
            self._led.setdefault(leader, []).append(position)
        starts = self._offsets.copy()
        starts[leaves] = starts[leaders]
        links = [_links(groups, starts)]
        for reaches in (own for rule, own in rules if rule.scalar):
            picks = (pair for own in reaches for pair in own.picks.items())
            if numbers := [starts[p] + flat_indices(pick, shapes[p]) for p, pick in picks]:
                numbers = np.concatenate(numbers)
                links.append(np.stack(np.broadcast_arrays(numbers[:1], numbers)))
        self._elements, self._firsts = _first_of_each_class(np.concatenate(links, axis=1))
        by_class = np.argsort(self._firsts, kind="stable")
        self._classes, self._members = self._firsts[by_class], self._elements[by_class]
        self._spans = dict(self._by_leaf(self._elements))

    def _by_leaf(self, numbers: np.ndarray) -> Iterator[tuple[int, slice]]:
        """Each leaf that has some of these ascending numbers, and which of them it has."""
        positions = np.searchsorted(self._offsets, numbers, side="right") - 1
        positions, starts = np.unique(positions, return_index=True)
        spans = itertools.starmap(slice, itertools.pairwise([*starts.tolist(), len(numbers)]))
        return zip(positions.tolist(), spans, strict=True)

    def _numbers(self, position: int, pick: Pick) -> np.ndarray:
        return self._offsets[position] + flat_indices(pick, self._shapes[position])

    def _pick_of(self, position: int, numbers: np.ndarray) -> Pick:
        return from_flat_indices(numbers - self._offsets[position], self._shapes[position])

    def closure(self, picks: Picks) -> Picks:
        """`picks`, and all that is tied to an element of them."""
        result = union_by_leaf(*({self._leaders.get(p, p): pick} for p, pick in picks.items()))
        if classes := [
            self._classes_in(*pair) for pair in result.items() if pair[0] in self._spans
        ]:
            reached = self._members_of(np.unique(np.concatenate(classes)))
            own = {p: self._pick_of(p, reached[span]) for p, span in self._by_leaf(reached)}
            result = union_by_leaf(result, own)
        result = {p: pick for first, pick in result.items() for p in self._led.get(first, [first])}
        return nonempty(dict(sorted(result.items())))

    def _classes_in(self, position: int, pick: Pick) -> np.ndarray:
        """The first member of each class that has some of these elements."""
        span = self._spans[position]
        if pick is True:
            return self._firsts[span]
        return self._firsts[span][np.isin(self._elements[span], self._numbers(position, pick))]

    def _members_of(self, classes: np.ndarray) -> np.ndarray:
        starts = np.searchsorted(self._classes, classes)
        sizes = np.searchsorted(self._classes, classes, side="right") - starts
        places = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        return np.sort(self._members[places])

    def followers(self, trained: Picks) -> dict[int, tuple[Pick, Sources]]:
        """For each leaf with `trained` elements that follow others: its free ones and sources."""
        result: dict[int, tuple[Pick, Sources]] = {}
        free = {}
        for position in (p for p in self._spans if p in trained):
            pick, span = trained[position], self._spans[position]
            elements, firsts = self._elements[span], self._firsts[span]
            untied = difference(pick, self._pick_of(position, elements[elements != firsts]))
            free[position] = self._numbers(position, untied)
            numbers = self._numbers(position, pick)
            if len(numbers) > len(free[position]):
                has_tie = np.isin(numbers, elements)
                numbers[has_tie] = firsts[np.searchsorted(elements, numbers[has_tie])]
                sources = tuple(p for p, _ in self._by_leaf(np.sort(numbers)))
                if not all(source in free for source in sources):
                    continue  # Another rule computes that leaf, which `TiedRule._plan` refuses.
                index = np.searchsorted(np.concatenate([free[p] for p in sources]), numbers)
                index = index.reshape(packed_shape(pick, self._shapes[position]))
                with jax.ensure_compile_time_eval():
                    result[position] = untied, Sources(sources, jnp.asarray(index))
        for position, leader in self._leaders.items():
            if position != leader and position in trained:
                sources = result[leader][1] if leader in result else Sources((leader,), None)
                result[position] = False, sources
        return result


def _first_of_each_class(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers in `pairs`, ascending, and for each the least one that it is linked to."""
    elements, links = np.unique(pairs, return_inverse=True)
    left, right = links.reshape(pairs.shape)
    first = np.arange(len(elements))
    while np.any(first[left] != first[right]):
        ends = first[left], first[right]
        np.minimum.at(first, np.maximum(*ends), np.minimum(*ends))
        while np.any(first != first[first]):
            first = first[first]
    return elements, elements[first]
