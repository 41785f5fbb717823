"""Elements that hold the same value."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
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
    union,
)
from treefreeze._regions.region import Points
from treefreeze._rules.rule import Plan, Rule
from treefreeze._specs.coerce import SpecLike, as_spec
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
        return ", scalar" if self.scalar else ""


def tied(*specs: SpecLike, scalar: bool = False) -> Rule:
    """Make parts of a model hold the same values, which must start equal.

    `params` holds each value once, at its first place, and its gradients add up. To name any
    member in `trainable` trains them all, and to name any in `frozen` freezes them all.

    Args:
        *specs: Two or more parts of equal shapes, which are tied element by element, in row-major
            order. Axes of length 1 do not count.
        scalar: Make all the elements of one or more specs a single number instead.

    Returns:
        A rule, to pass as `via=`.

    Examples:
        >>> params, rest = tfz.split({"a": 1.0, "b": 1.0}, via=tfz.tied("a", "b"))
        >>> params["b"] is None
        True
        >>> float(jax.grad(tfz.combined(lambda m: m["a"] + 2 * m["b"]))(params, rest)["a"])
        3.0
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


class Ties:
    """Which elements of a model follow which earlier ones.

    Whole leaves of one shape are tied by position, which costs nothing for each element. Other
    elements are numbered through the whole model, in tree order.
    """

    def __init__(
        self,
        rules: Sequence[tuple[TiedRule, Sequence[Reach]]],
        names: Sequence[str],
        shapes: Sequence[Any],
    ) -> None:
        self._names, self._shapes = names, shapes
        self._offsets = np.cumsum([0, *(math.prod(shape or ()) for shape in shapes)])
        self._leaders: dict[int, int] = {}
        pairs = [np.zeros((2, 0), np.intp)]
        for rule, reaches in rules:
            members = [reach.picks for reach in reaches]
            pairs += self._scalar_pairs(members) if rule.scalar else self._pairs(rule, members)
        self._elements, self._firsts = _first_of_each_class(np.concatenate(pairs, axis=1))
        self._positions = np.unique(self._position_of(self._elements)).tolist()

    def _numbers(self, position: int, pick: Pick) -> np.ndarray:
        return self._offsets[position] + flat_indices(pick, self._shapes[position])

    def _position_of(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._offsets, numbers, side="right") - 1

    def _pick_of(self, position: int, numbers: np.ndarray) -> Pick:
        own = numbers[self._position_of(numbers) == position] - self._offsets[position]
        return from_flat_indices(own, self._shapes[position])

    def _scalar_pairs(self, members: list[Picks]) -> Iterator[np.ndarray]:
        if numbers := [self._numbers(*part) for picks in members for part in picks.items()]:
            numbers = np.concatenate(numbers)
            yield np.stack(np.broadcast_arrays(numbers[:1], numbers))

    def _pairs(self, rule: TiedRule, members: list[Picks]) -> Iterator[np.ndarray]:
        uses = collections.Counter(position for picks in members for position in picks)
        if len(set(map(len, members))) > 1:
            raise self._unequal(rule, [list(picks.items()) for picks in members])
        for parts in zip(*(picks.items() for picks in members), strict=True):
            if not all(self._alike(*pair) for pair in itertools.combinations(parts, 2)):
                raise self._unequal(rule, [[part] for part in parts])
            positions = [position for position, _ in parts]
            whole = all(pick is True and uses[position] == 1 for position, pick in parts)
            if whole and len({self._shapes[position] for position in positions}) == 1:
                self._leaders.update(dict.fromkeys(sorted(positions)[1:], min(positions)))
            else:
                first, *others = (self._numbers(*part) for part in parts)
                yield from (np.stack([first, other]) for other in others)

    def _shape(self, part: tuple[int, Pick]) -> Shape:
        return tuple(n for n in packed_shape(part[1], self._shapes[part[0]]) if n != 1)

    def _alike(self, left: tuple[int, Pick], right: tuple[int, Pick]) -> bool:
        if isinstance(left[1], Points) or isinstance(right[1], Points):
            return math.prod(self._shape(left)) == math.prod(self._shape(right))
        return self._shape(left) == self._shape(right)

    def _unequal(self, rule: TiedRule, members: list[list[tuple[int, Pick]]]) -> ValueError:
        shown = (
            listed([f"{self._shape(part)} of {quoted(self._names[part[0]])}" for part in parts], 3)
            for parts in members
        )
        return ValueError(
            f"{rule!r} needs parts of equal shapes, but has "
            f"{' against '.join(text or 'nothing' for text in shown)}.\n  Select alike in each "
            "spec, or pass scalar=True to make all of their elements one number."
        )

    def closure(self, picks: Picks) -> Picks:
        """`picks`, and all that is tied to an element of them."""
        result = dict(picks)
        for follower, leader in self._leaders.items():
            result[leader] = union(result.get(leader, False), result.get(follower, False))
        result.update({follower: result[leader] for follower, leader in self._leaders.items()})
        if numbers := [self._numbers(p, picks[p]) for p in self._positions if p in picks]:
            classes = self._firsts[np.isin(self._elements, np.concatenate(numbers))]
            reached = self._elements[np.isin(self._firsts, classes)]
            for p in self._positions:
                result[p] = union(result.get(p, False), self._pick_of(p, reached))
        return nonempty(dict(sorted(result.items())))

    def followers(self, trained: Picks) -> dict[int, tuple[Pick, Sources]]:
        """For each leaf with `trained` elements that follow others: its free ones and sources."""
        result: dict[int, tuple[Pick, Sources]] = {
            p: (False, Sources((q,), None)) for p, q in self._leaders.items() if p in trained
        }
        following = self._elements[self._elements != self._firsts]
        free = {}
        for position in (p for p in self._positions if p in trained):
            pick = trained[position]
            untied = difference(pick, self._pick_of(position, following))
            free[position] = self._numbers(position, untied)
            numbers = self._numbers(position, pick)
            if len(numbers) > len(free[position]):
                has_tie = np.isin(numbers, self._elements)
                numbers[has_tie] = self._firsts[np.searchsorted(self._elements, numbers[has_tie])]
                sources = np.unique(self._position_of(numbers)).tolist()
                index = np.searchsorted(np.concatenate([free[p] for p in sources]), numbers)
                index = index.reshape(packed_shape(pick, self._shapes[position]))
                with jax.ensure_compile_time_eval():
                    result[position] = untied, Sources(tuple(sources), jnp.asarray(index))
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
