"""The base of all specs, and their algebra."""

import abc
import collections
import dataclasses
import functools
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

from treefreeze._regions.picks import Draft, both, either, negate
from treefreeze._specs.order import Index
from treefreeze._tree.outline import Node, Outline


@dataclasses.dataclass(frozen=True)
class Query:
    """A question to a spec: what do you select of these leaves?

    Attributes:
        outline: The whole tree.
        positions: The leaves in question.
        scope: The subtree that a prefix tree gave this spec. `None` for the whole tree.
        aliases: For leaves that are one parameter, a map from later positions to the first.
        memo: Answers that hold for the whole tree, shared by all questions about it.
    """

    outline: Outline
    positions: Sequence[int]
    scope: Node | None = None
    aliases: Mapping[int, int] = dataclasses.field(default_factory=dict)
    memo: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def about(self, positions: Sequence[int], scope: Node | None = None) -> "Query":
        return Query(self.outline, positions, scope or self.scope, self.aliases, self.memo)

    def with_aliases(self, positions: Iterable[int]) -> list[int]:
        """These positions and all others of the same parameters, in order."""
        if "aliases" not in self.memo:
            self.memo["aliases"] = {}
            for alias, first in self.aliases.items():
                self.memo["aliases"].setdefault(first, []).append(alias)
        firsts = {self.aliases.get(p, p) for p in positions}
        return sorted(firsts.union(*(self.memo["aliases"].get(p, ()) for p in firsts)))


class Spec(abc.ABC):
    """An immutable description of a part of a tree: some leaves, or some elements of arrays.

    `path`, `index`, `mask`, `leaf`, `instance`, `at` and `select` make specs. Combine them with
    `&` (both), `|` (either), `-` (without) and `~` (the others); one operand may be any
    `SpecLike`, such as a string. This class is for annotations and `isinstance`, not for
    subclassing.

    Examples:
        >>> spec = (tfz.path("table") & tfz.index[-1]) | "bias"
        >>> tfz.select({"bias": jnp.ones(2), "table": jnp.ones((9, 2))}, spec).size
        4
    """

    __module__ = "treefreeze"
    __slots__ = ()
    __array_ufunc__ = None  # so that `numpy_mask & spec` reaches `__rand__`
    # Reading a shorthand takes every kind of spec, so the module that knows them all sets this.
    _coerce: "ClassVar[staticmethod[[Any], Spec]]"

    @abc.abstractmethod
    def _pick(self, query: Query) -> list[Draft]:
        """What this spec selects of each leaf in `query.positions`."""

    def _terms(self, positive: bool = True) -> "Iterator[tuple[Spec, bool]]":
        """The simple specs in this one, each with whether it adds to the result or takes away."""
        yield self, positive

    def _candidates(self, query: Query) -> Collection[int] | None:
        """Positions outside which it selects nothing, if it knows them without asking each leaf."""
        return None

    def _claims(self, query: Query) -> Iterable[int]:
        """The positions of the variables that, in `trainable`, it makes parameters of."""
        return ()

    @property
    def _has_order(self) -> bool:
        """Whether this simple spec has anything to say in `_indices`."""
        return False

    def _indices(self, query: Query) -> Iterator[tuple[int, Index]]:
        """Each `index[...]` that may order a leaf in `query.positions`, which it all selects."""
        return iter(())

    def __and__(self, other: Any) -> "Spec":
        return _And.of(self, self._coerce(other))

    def __rand__(self, other: Any) -> "Spec":
        return _And.of(self._coerce(other), self)

    def __or__(self, other: Any) -> "Spec":
        return _Or.of(self, self._coerce(other))

    def __ror__(self, other: Any) -> "Spec":
        return _Or.of(self._coerce(other), self)

    def __sub__(self, other: Any) -> "Spec":
        return _Minus.of(self, self._coerce(other))

    def __rsub__(self, other: Any) -> "Spec":
        return _Minus.of(self._coerce(other), self)

    def __invert__(self) -> "Spec":
        return _Not(self)

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no truth value. Use |, & and ~, not `or`, `and` and `not`.")


@dataclasses.dataclass(frozen=True, repr=False)
class Constant(Spec):
    """Everything, or nothing."""

    value: bool

    def _pick(self, query: Query) -> list[Draft]:
        return [self.value] * len(query.positions)

    def __repr__(self) -> str:
        return repr(self.value)


@dataclasses.dataclass(frozen=True, repr=False)
class _Not(Spec):
    spec: Spec

    def _pick(self, query: Query) -> list[Draft]:
        return list(map(negate, self.spec._pick(query)))

    def _terms(self, positive: bool = True) -> Iterator[tuple[Spec, bool]]:
        return self.spec._terms(not positive)

    def __repr__(self) -> str:
        return f"~{_operand(self.spec)}"


@dataclasses.dataclass(frozen=True, repr=False)
class _Chain(Spec):
    """Specs joined by one operator."""

    symbol: ClassVar[str]
    specs: tuple[Spec, ...]

    @classmethod
    def of(cls, left: Spec, right: Spec) -> Spec:
        # Staying flat lets a loop add thousands of terms, as with `|=`.
        return cls((*left.specs, right) if type(left) is cls else (left, right))

    def _operands(self) -> Sequence[Spec]:
        return self.specs

    def _terms(self, positive: bool = True) -> Iterator[tuple[Spec, bool]]:
        for spec in self._operands():
            yield from spec._terms(positive)

    def __repr__(self) -> str:
        return f" {self.symbol} ".join(map(_operand, self.specs))


class _Or(_Chain):
    symbol = "|"

    def _pick(self, query: Query) -> list[Draft]:
        first, *others = self._operands()
        picks = first._pick(query)
        for spec in others:
            picks = list(map(either, picks, spec._pick(query)))
        return picks

    def _candidates(self, query: Query) -> Collection[int] | None:
        found: list[Any] = [spec._candidates(query) for spec in self.specs]
        return None if None in found else set().union(*found)

    def _indices(self, query: Query) -> Iterator[tuple[int, Index]]:
        reached = [
            [p for p, x in zip(query.positions, spec._pick(query), strict=True) if x is not False]
            for spec in self.specs
        ]
        counts = collections.Counter(position for own in reached for position in own)
        for spec, own in zip(self.specs, reached, strict=True):
            for position, index in spec._indices(query.about(own)):
                yield position, index._replace(is_joined=True) if counts[position] > 1 else index


class _And(_Chain):
    symbol = "&"

    def _pick(self, query: Query) -> list[Draft]:
        first, *others = self._operands()
        picks = first._pick(query)
        for spec in others:
            chosen = [k for k, pick in enumerate(picks) if pick is not False]
            # Ask even about no leaves at all, so that a typo on the right is still reported.
            answers = spec._pick(query.about([query.positions[k] for k in chosen]))
            for k, answer in zip(chosen, answers, strict=True):
                picks[k] = both(picks[k], answer)
        return picks

    def _candidates(self, query: Query) -> Collection[int] | None:
        found = (spec._candidates(query) for spec in self._operands())
        return min((own for own in found if own is not None), key=len, default=None)

    def _indices(self, query: Query) -> Iterator[tuple[int, Index]]:
        for spec in self._operands():
            yield from spec._indices(query)


class _Minus(_And):
    symbol = "-"

    def _operands(self) -> Sequence[Spec]:
        return [self.specs[0], *map(_Not, self.specs[1:])]


def _operand(spec: Spec) -> str:
    return f"({spec!r})" if isinstance(spec, _Chain) else repr(spec)


def display_name(function: Any) -> str:
    """How a spec's `repr` shows a function or a type."""
    return getattr(function, "__name__", None) or repr(function)


def named_and_excluded(spec: Spec) -> tuple[Spec, Spec]:
    """Two specs whose difference is `spec`: `(a, b)` for `a - b`, and `(True, b)` for `~b`.

    A tie needs them apart: to name one member trains all, and to exclude one freezes all.
    """
    if isinstance(spec, _Not):
        return Constant(True), spec.spec
    if not isinstance(spec, _And):
        return spec, Constant(False)
    named, excluded = zip(*map(named_and_excluded, spec._operands()), strict=True)
    return functools.reduce(operator.and_, named), functools.reduce(operator.or_, excluded)
