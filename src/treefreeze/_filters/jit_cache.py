"""Finding the compiled program for a call of `filter_jit`, fast enough to do on every call.

Equal functions share their programs, and the cache keeps none of those functions alive.
"""

import collections
import inspect
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import jax
import jax.tree_util as jtu
import numpy as np

from treefreeze._calls.arguments import Call, by_name, leaf_names, traced_numbers
from treefreeze._errors import listed, quoted, warn
from treefreeze._specs.spec import Spec
from treefreeze._tree.flatten import (
    Skeleton,
    fields_of,
    flatten,
    is_own_key,
    static_data,
    static_key,
)
from treefreeze._tree.leaves import describe, is_array, is_number, is_traced
from treefreeze._tree.outline import Outline
from treefreeze._types import PyTree

_Program = TypeVar("_Program")

_WARN_AT = 10
_MAX_PROGRAMS = 2048
_MAX_CHECKED_NODES = 64
# A function that a pytree holds in a static field, as a `Partial` does, cannot be seen to die.
_MAX_SHARED = 1024


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`operator.itemgetter`, but always giving a tuple."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: tuple([items[position] for position in positions])


def is_dynamic(leaf: Any) -> bool:
    """Whether compiled code takes or returns this leaf. A `ShapeDtypeStruct` has no values."""
    return is_traced(leaf) or (is_array(leaf) and not isinstance(leaf, jax.ShapeDtypeStruct))


class LeafKinds:
    """Which leaves are traced. It depends only on their types, so it is worked out once.

    Attributes:
        traced: The positions of the traced leaves.
        static: The positions of the others.
        arrays: Picks the traced leaves out of all.
        key: Equal for two calls that can share compiled code.
    """

    def __init__(self, leaves: Sequence[Any], numbers: Sequence[int]) -> None:
        also = set(numbers)
        flags = [is_dynamic(x) or p in also for p, x in enumerate(leaves)]
        self.traced = [position for position, flag in enumerate(flags) if flag]
        self.static = [position for position, flag in enumerate(flags) if not flag]
        self.arrays = picker(self.traced)
        self._statics = picker(self.static)
        statics = self._statics(leaves)
        # 1, 1.0 and True are equal and hash alike, but trace to different programs.
        self.key = bytes(flags), tuple(map(type, statics))
        self._are_own_keys = all(map(is_own_key, statics))

    def statics(self, leaves: Sequence[Any]) -> tuple[Any, ...]:
        """A key for each static leaf."""
        statics = self._statics(leaves)
        return statics if self._are_own_keys else tuple(map(static_key, statics))


_KNOWN: dict[Any, LeafKinds] = {}
_MAX_KNOWN = 1024


def leaf_kinds(leaves: Sequence[Any], numbers: tuple[int, ...] = ()) -> LeafKinds:
    """Which leaves are traced: the arrays, and those at the positions `numbers` too."""
    types = tuple(map(type, leaves))
    if (kinds := _KNOWN.get((types, numbers))) is not None:
        return kinds
    if any(issubclass(each, np.ndarray) for each in set(types)):
        # This one type covers both numbers, which are traced, and strings, which are not.
        types = tuple(
            [(type(x), x.dtype) if isinstance(x, np.ndarray) else type(x) for x in leaves]
        )
        if (kinds := _KNOWN.get((types, numbers))) is not None:
            return kinds
    if len(_KNOWN) >= _MAX_KNOWN:
        _KNOWN.clear()
    kinds = _KNOWN[types, numbers] = LeafKinds(leaves, numbers)
    return kinds


class Programs(Generic[_Program]):
    """One function's programs, one for each value of a call's structure and static leaves.

    It keeps no reference to the function, so it can be cached for as long as that lives.
    """

    def __init__(self, trace: Spec | None) -> None:
        self._trace = trace
        self._programs: dict[Any, _Program] = {}
        self._numbers: dict[Any, tuple[int, ...]] = {}
        self._values: dict[Any, set[Any]] = collections.defaultdict(set)
        self._blamed: set[str] = set()
        self._is_large = False

    def find(
        self,
        fun: Callable[..., Any],
        call: Call,
        build: Callable[[Skeleton], _Program],
        abstract: bool = False,
    ) -> tuple[_Program, tuple[Any, ...], list[Any]]:
        """The program for a call, built if it is new; the call's arrays; and all of its leaves.

        With `abstract`, a `ShapeDtypeStruct` stands for an array. Otherwise it is static.
        """
        # The check for cycles costs time at each node, so it ends once a large tree has passed.
        leaves, treedef = jtu.default_registry.flatten(call) if self._is_large else flatten(call)
        kinds, numbers = leaf_kinds(leaves), ()
        if self._trace is not None:
            try:
                numbers = self._numbers.get((treedef, kinds.key))
            except ValueError:
                refuse_static_array(by_name(fun, call))
            if numbers is None:
                numbers = self._numbers[treedef, kinds.key] = traced_numbers(fun, call, self._trace)
            kinds = leaf_kinds(leaves, numbers)
        if abstract:
            kinds = leaf_kinds(
                leaves, (*numbers, *(p for p in kinds.static if is_array(leaves[p])))
            )
        key = treedef, kinds.key, kinds.statics(leaves)
        try:
            program = self._programs.get(key)
        except TypeError:
            refuse_unhashable(kinds, leaves, leaf_names(fun, call))
        except ValueError:
            refuse_static_array(by_name(fun, call))
        if program is None:
            self._count_compilation(fun, call, key, kinds, leaves)
            self._is_large = treedef.num_nodes > _MAX_CHECKED_NODES
            if len(self._programs) >= _MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            # A new shape is traced later, when the caller may have changed an array of strings.
            own = [x.copy() if isinstance(x, np.ndarray) and not is_array(x) else x for x in leaves]
            program = self._programs[key] = build(Skeleton(treedef, own, kinds.traced))
        return program, kinds.arrays(leaves), leaves

    def _count_compilation(
        self, fun: Callable[..., Any], call: Call, key: Any, kinds: LeafKinds, leaves: list[Any]
    ) -> None:
        changing = []
        for position, value in zip(kinds.static, key[2], strict=True):
            values = self._values[hash(key[:2]), position]
            if len(values) < _WARN_AT:
                values.add(value)
                if len(values) == _WARN_AT:
                    changing.append(position)
        names = leaf_names(fun, call) if changing else []
        if changing := [position for position in changing if names[position] not in self._blamed]:
            self._blamed.update(names[position] for position in changing)
            numbers = [names[position] for position in changing if is_number(leaves[position])]
            remedy = (
                f"Pass it as an array, or trace it with trace={quoted(numbers[0])}."
                if numbers
                else "Reuse one value, or pass what changes as an array (`trace=` takes numbers)."
            )
            warn(
                f"{getattr(fun, '__name__', type(fun).__name__)} is being compiled for the "
                f"{_WARN_AT}th time, because {listed([quoted(names[p]) for p in changing])} is "
                f"static and keeps changing. {remedy}"
            )


def refuse_static_array(tree: PyTree) -> NoReturn:
    """Call while handling a `ValueError` from comparing structures, to name the field."""
    for node in reversed(list(Outline(tree).root.walk())):
        if node.children is not None and (arrays := _arrays_in(static_data(node.value))):
            fields = [
                name
                for name, value in fields_of(node.value).items()
                if any(id(array) in arrays for array in flatten(value)[0])
                and not any(child.value is value for child in node.children)
            ]
            field = f"{node.name}.{fields[0]}" if fields else node.name
            raise ValueError(
                f"{quoted(field)} has an array in a static field of {type(node.value).__name__}, "
                "and static fields must compare with ==. Make it an ordinary field, and freeze it "
                "if it must not train; or make it a tuple."
            ) from None
    raise


def _arrays_in(data: Any, depth: int = 4) -> set[int]:
    """The `id` of each array in static data, which a library may wrap in objects of its own."""
    found = set()
    for leaf in flatten(data)[0]:
        if isinstance(leaf, np.ndarray | jax.Array):
            found.add(id(leaf))
        elif depth and not callable(leaf):
            found |= _arrays_in(fields_of(leaf), depth - 1)
    return found


def refuse_unhashable(kinds: LeafKinds, leaves: Sequence[Any], names: Sequence[str]) -> NoReturn:
    """Call while handling a `TypeError` from hashing a key, to name the leaf that caused it."""
    for position, value in zip(kinds.static, kinds.statics(leaves), strict=True):
        try:
            hash(value)
        except TypeError:
            raise TypeError(
                f"{quoted(names[position])} ({describe(leaves[position])}) is not an array, so it "
                "is static and must be hashable. Use a hashable type, such as a frozenset or a "
                "frozen dataclass, or register its class as a pytree."
            ) from None
    raise


_SHARED: dict[Any, Programs[Any]] = {}


def programs_of(
    fun: Callable[..., Any], options: Hashable, trace: Spec | None
) -> tuple[Programs[Any], tuple[Any, ...]]:
    """The programs that `fun` shares with functions equal to it but for arrays, and its arrays."""
    leaves, treedef = flatten(fun)
    kinds = leaf_kinds(leaves)
    statics = kinds.statics(leaves)
    identities = list(map(_identity_parts, statics))
    values = (
        tuple(map(id, parts)) or value for parts, value in zip(identities, statics, strict=True)
    )
    key = options, treedef, kinds.key, tuple(values)
    try:
        programs = _SHARED.get(key)
    except TypeError:
        refuse_unhashable(kinds, leaves, Outline({"fun": fun}).names)
    except ValueError:
        refuse_static_array({"fun": fun})
    if programs is None:
        if len(_SHARED) >= _MAX_SHARED:
            _SHARED.pop(next(iter(_SHARED)), None)
        programs = _SHARED[key] = Programs(trace)
        for parts in identities:
            for part in parts:
                weakref.finalize(part, _SHARED.pop, key, None).atexit = False
    return programs, kinds.arrays(leaves)


def _identity_parts(value: Any) -> tuple[Any, ...]:
    """The objects by whose identity this value compares. Once one dies, its entry is dead."""
    parts: Any
    if inspect.ismethod(value):
        parts = (value.__func__, value.__self__)
    else:
        parts = (value,) if type(value).__hash__ is object.__hash__ else ()
    return parts if all(part.__class__.__weakrefoffset__ for part in parts) else ()
