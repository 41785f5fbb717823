"""What a variable of a rewritten jaxpr may hold in place of an array."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from treefreeze._combined import blocks
from treefreeze._regions.arrays import in_device_memory, in_memory_of
from treefreeze._regions.region import Block
from treefreeze._types import Operand, Operands, Shape


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray:
    """An array that depends on no trained value, and is computed only where it is used.

    Attributes:
        read: Computes it.
        rereads: Whether to read it again in the backward pass. To keep a step's row of a stack
            would copy the stack, and to keep an expanded matrix would undo its quantisation.
        transposes: The array that it is a transpose of, and the permutation, if it is one.
        source: An array and a block of it, if this is known to hold those values in their order.
        is_zero: Whether it is known to be all zeros.
        leaves: The names of the quantised leaves that it would expand.
    """

    read: Callable[[], Any]
    rereads: bool = False
    transposes: "tuple[LazyArray, Sequence[Any]] | None" = None
    source: tuple[Any, Block] | None = None
    is_zero: bool = False
    leaves: frozenset[str] = frozenset()

    @classmethod
    def of(cls, array: Any) -> "LazyArray":
        return cls(lambda: array)

    def then(self, fun: Callable[[Any], Any]) -> "LazyArray":
        """`fun(array)`, for a `fun` that keeps zeros zero."""
        return LazyArray(
            lambda: fun(self.read()), self.rereads, is_zero=self.is_zero, leaves=self.leaves
        )

    def source_of(self, part: Block) -> tuple[Any, Block] | None:
        """The `source` of a part of this array."""
        if not self.source or self.source[1].packed_shape != part.shape:
            return None
        array, outer = self.source
        lines = (outer.indices(axis)[part.indices(axis)] for axis in range(len(part.shape)))
        return array, Block.of(outer.shape, lines)

    def take(self, part: Block) -> "LazyArray":
        taken = self.then(lambda array: blocks.take(part, array))
        return dataclasses.replace(taken, source=self.source_of(part))

    def use(self, fun: Callable[[Any], Any]) -> Any:
        """`fun(array)`, for a `fun` that is one product. If it `rereads`, it is not saved."""
        if self.rereads:
            return jax.checkpoint(lambda: fun(self.read()), prevent_cse=False)()
        return fun(self.read())


@dataclasses.dataclass(frozen=True, eq=False)
class Composite(abc.ABC):
    """A base and a trained part. The base is a frozen array, or another composite.

    Attributes:
        base: It has the shape and dtype of the whole.
        part: Where the whole may differ from the base.
        arrays: What the trained part is made of.
        leaves: The names of the leaves that a gradient would reach through it.
    """

    base: Any
    part: Block
    arrays: tuple[Any, ...]
    leaves: frozenset[str]

    @property
    def shape(self) -> Shape:
        return self.part.shape

    @property
    def root(self) -> LazyArray:
        """The frozen array at the bottom."""
        return self.base.root if isinstance(self.base, Composite) else self.base

    @property
    def factors(self) -> Sequence[Any]:
        return self.arrays

    @property
    def masked_axes(self) -> list[int]:
        """The axes along which `part` must stay as it is, because the arrays do not show it."""
        return []

    @abc.abstractmethod
    def onto(self, old: Operand, arrays: Sequence[Operand]) -> Operand:
        """The whole, given the base and `factors` as arrays; or the same look-up in each."""

    def dense(self) -> Operand:
        array = self.root.read()
        for level in levels(self):
            array = level.onto(array, level.factors)
        return array

    def changed(self, base: Any, part: Block, *arrays: Any) -> Any:
        """A value of this kind from other pieces, or just the base if nothing in it trains."""
        return type(self)(base, part, arrays, self.leaves) if part.size else base

    def rebuilt(self, root: Any, change: Callable[[Any, Any], Any] | None = None) -> Any:
        """This on another root. `change(level, new_base)` makes each level anew, or declines."""
        for level in levels(self):
            root = change(level, root) if change else level.changed(root, level.part, *level.arrays)
            if root is None:
                break
        return root


class Patched(Composite):
    """The base, with packed values in a part of it. The base may hold anything there, even NaN."""

    @property
    def values(self) -> Any:
        return self.arrays[0]

    def onto(self, old: Operand, arrays: Sequence[Operand]) -> Operand:
        return blocks.put(self.part, old, arrays[0])

    def changed(self, base: Any, part: Block, *arrays: Any) -> Any:
        return arrays[0] if part.is_whole and part.size else super().changed(base, part, *arrays)

    def take(self, part: Block) -> Operand:
        """The packed form of any part."""
        shared = self.part.overlap(part)
        if not shared.size:
            return blocks.take(part, self.base.read())
        values = blocks.take(shared.within(self.part), self.values)
        if shared.size == part.size:
            return values
        return blocks.put(shared.within(part), blocks.take(part, self.base.read()), values)

    def widened(self, part: Block) -> "Patched":
        """The same array, with values for a larger part."""
        return Patched(self.base, part, (self.take(part),), self.leaves)


class Factored(Composite):
    """A composite of thin factors, which may stand in for the whole in any look-up.

    Each has an axis for its rank and then the base's axes, with length 1 where it does not vary.
    """

    def changed(self, base: Any, part: Block, *arrays: Any) -> Any:
        if part.shape:
            return super().changed(base, part, *arrays)
        # A scalar is the one operand that meets arrays of another rank.
        return self.onto(base.read() if isinstance(base, LazyArray) else base, arrays)


class Adapted(Factored):
    """The base, plus the sum over their rank of the product of two factors: zero outside `part`."""

    def onto(self, old: Operand, arrays: Sequence[Operand]) -> Operand:
        return rounded_once(jnp.add, old, multiply(*arrays))


class Scaled(Factored):
    """The base, times one factor of rank 1 in `part`. Where the factor reaches beyond, it is one.

    It is never above an `Adapted`, whose factors are scaled instead.
    """

    @property
    def masked_axes(self) -> list[int]:
        return [axis for axis in self.part.cut_axes if self.arrays[0].shape[axis + 1] == 1]

    @property
    def factors(self) -> Sequence[Any]:
        return (*self.arrays, self.part.mask()[None]) if self.masked_axes else self.arrays

    @staticmethod
    def multiplier(factors: Sequence[Operand]) -> Operand:
        scale, *mask = (lax.squeeze(factor, [0]) for factor in factors)
        return jnp.where(mask[0], scale, 1) if mask else scale

    def onto(self, old: Operand, arrays: Sequence[Operand]) -> Operand:
        return rounded_once(jnp.multiply, old, self.multiplier(arrays))


# What a variable of the rewritten jaxpr holds.
Value: TypeAlias = Operand | LazyArray | Composite
Values: TypeAlias = list[Value]


def levels(value: object) -> list[Any]:
    """The composites that make up a value, from the bottom to the value itself."""
    return [*levels(value.base), value] if isinstance(value, Composite) else []


def root_of(value: Value) -> Any:
    return value.root if isinstance(value, Composite) else value


def arrays_in(value: Value) -> Operands:
    """What the trained parts of all its levels are made of."""
    return [array for level in levels(value) for array in level.arrays]


def common_dtype(*arrays: Any) -> np.dtype:
    """The dtype that holds these arrays or dtypes, even if the user's code forbids promotion."""
    with jax.numpy_dtype_promotion("standard"):
        # JAX promotes no 8-bit float, and every wider one holds it.
        return jnp.result_type(*(x for x in arrays if jnp.result_type(x).itemsize > 1), 0.0)


def rounded_once(operation: Callable[[Any, Any], Any], old: Operand, update: Operand) -> Operand:
    """`operation(old, update)` in the wider of their dtypes, and then in that of `old`."""
    dtype = common_dtype(old, update)
    new = operation(in_device_memory(old).astype(dtype), update.astype(dtype))
    return in_memory_of(old, new.astype(old.dtype))


def multiply(down: Operand, up: Operand) -> Operand:
    """The sum over the first axis of `down * up`, as a matrix product."""
    axes = range(1, down.ndim)
    lone = [[axis for axis in axes if factor.shape[axis] == 1] for factor in (down, up)]
    kept = [[0, *(axis for axis in axes if axis not in ones)] for ones in lone]
    varying = sorted({*kept[0], *kept[1]} - {0})
    down_, up_ = lax.squeeze(down, lone[0]), lax.squeeze(up, lone[1])
    # The user's code has no product here, so it expects none of a product's rounding.
    product = jnp.einsum(down_, kept[0], up_, kept[1], varying, precision="highest")
    return product.reshape(np.broadcast_shapes(down.shape[1:], up.shape[1:]))


def flatten_values(values: Sequence[Value]) -> tuple[Operands, Callable[[Sequence[Any]], Values]]:
    """The arrays in some values, and a function that puts others in their places.

    The function refers to no array, so it can outlive the trace.
    """
    arrays: list[Any] = []
    forms: list[Any] = []
    for value in values:
        if isinstance(value, Composite):
            arrays += [value.root.read(), *arrays_in(value)]
            forms.append([(type(x), x.part, len(x.arrays), x.leaves) for x in levels(value)])
        else:
            arrays.append(value.read() if isinstance(value, LazyArray) else value)
            forms.append(isinstance(value, LazyArray))

    def unflatten(arrays: Sequence[Any]) -> Values:
        supply = iter(arrays)

        def build(form: Any) -> Value:
            if isinstance(form, bool):
                return LazyArray.of(next(supply)) if form else next(supply)
            value: Any = LazyArray.of(next(supply))
            for kind, part, count, leaves in form:
                value = kind(value, part, tuple(next(supply) for _ in range(count)), leaves)
            return value

        return list(map(build, forms))

    return arrays, unflatten


def leaves_of(values: Sequence[Value]) -> frozenset[str]:
    return frozenset[str]().union(*(x.leaves for x in values if isinstance(x, Composite)))
