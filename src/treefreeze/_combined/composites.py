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
from treefreeze._split.layout import TrainedLeaf
from treefreeze._types import Operand, Operands, Shape


@dataclasses.dataclass(frozen=True, eq=False)
class LazyArray:
    """An array that depends on no trained value, and is computed only where it is used.

    Attributes:
        read: Computes it.
        in_loop: Whether it is a step's row of a stack. Were that kept for the backward pass, the
            stack would be copied, so it is read again there.
        transposes: The array that it is a transpose of, and the permutation, if it is one.
    """

    read: Callable[[], Any]
    in_loop: bool = False
    transposes: "tuple[LazyArray, Sequence[Any]] | None" = None

    @classmethod
    def of(cls, array: Any) -> "LazyArray":
        return cls(lambda: array)

    def then(self, fun: Callable[[Any], Any]) -> "LazyArray":
        return LazyArray(lambda: fun(self.read()), self.in_loop)

    def use(self, fun: Callable[[Any], Any]) -> Any:
        """`fun(array)`, for a `fun` that is one product. In a loop, the array is not saved."""
        if self.in_loop:
            return jax.checkpoint(lambda: fun(self.read()), prevent_cse=False)()
        return fun(self.read())


@dataclasses.dataclass(frozen=True, eq=False)
class Composite(abc.ABC):
    """A frozen base and a trained part.

    Attributes:
        base: It has the shape and dtype of the whole.
        part: Where the whole may differ from the base.
        arrays: What the trained part is made of.
        leaves: The names of the leaves that a gradient would reach through it.
    """

    base: LazyArray
    part: Block
    arrays: tuple[Any, ...]
    leaves: frozenset[str]

    @property
    def shape(self) -> Shape:
        return self.part.shape

    @abc.abstractmethod
    def dense(self) -> Any: ...

    def changed(self, base: LazyArray, part: Block, *arrays: Any) -> Any:
        """A value of this kind from other pieces, or just the base if nothing in it trains."""
        return type(self)(base, part, arrays, self.leaves) if part.size else base


class Patched(Composite):
    """The base, with packed values in a part of it. The base may hold anything there, even NaN."""

    @property
    def values(self) -> Any:
        return self.arrays[0]

    def dense(self) -> Operand:
        return blocks.put(self.part, self.base.read(), self.values)

    def changed(self, base: LazyArray, part: Block, *arrays: Any) -> Any:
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


class Adapted(Composite):
    """The base, plus the sum over their first axis of the product of two factors.

    After that axis, each factor has the base's axes, with length 1 where it does not vary. The
    product is zero outside of `part`.
    """

    def dense(self) -> Operand:
        return add_update(self.base.read(), multiply(*self.arrays))

    def changed(self, base: LazyArray, part: Block, *arrays: Any) -> Any:
        value = super().changed(base, part, *arrays)
        # A scalar is the one operand that meets arrays of another rank.
        return value if part.shape else value.dense()


# What a variable of the rewritten jaxpr holds.
Value: TypeAlias = Operand | LazyArray | Composite
Values: TypeAlias = list[Value]


def common_dtype(*arrays: Operand) -> np.dtype:
    """The dtype that holds all of these, even if the user's code forbids promotion."""
    with jax.numpy_dtype_promotion("standard"):
        # JAX promotes no 8-bit float, and every wider one holds it.
        return jnp.result_type(*(x for x in arrays if jnp.result_type(x).itemsize > 1), 0.0)


def add_update(old: Operand, update: Operand) -> Operand:
    """A sum that is rounded once, to the dtype of `old`."""
    dtype = common_dtype(old, update)
    new = in_device_memory(old).astype(dtype) + update.astype(dtype)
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


def as_composite(
    leaf: TrainedLeaf, base: Operand | None, values: Any, name: str
) -> Composite | None:
    """A trained leaf as a composite, given the arguments of `whole_leaf`, if it can be one."""
    pick, factoring = leaf.pick, leaf.form if leaf.form.keeps_base else None
    if leaf.form.kind == "adapted":
        return None
    is_known = isinstance(pick, Block) and all(type(x) is np.ndarray for x in jax.tree.leaves(pick))
    if not (factoring or is_known) or not (base := jnp.asarray(base)).size:
        return None
    part = Block.of(base.shape, pick.axes if isinstance(pick, Block) else None)
    if not factoring:
        return Patched(LazyArray.of(base), part, (values,), frozenset({name}))

    def in_place(factor: Operand, rank_axis: int, is_input: bool) -> Operand:
        factor = jnp.moveaxis(factor, rank_axis, 0)
        lengths = [
            length if axis < factoring.stacked or (axis in factoring.in_axes) == is_input else 1
            for axis, length in enumerate(base.shape)
        ]
        layers = Block.of((len(factor), *lengths), (None, *part.axes))
        factor = factor.reshape(layers.packed_shape)
        return blocks.put(layers, jnp.zeros(layers.shape, factor.dtype), factor)

    down, up = values
    factors = (
        in_place(down, -1, is_input=True),
        in_place(up * (factoring.alpha / factoring.rank), -2, is_input=False),
    )
    return Adapted(LazyArray.of(base), part, factors, frozenset({name}))


def flatten_values(values: Sequence[Value]) -> tuple[Operands, Callable[[Sequence[Any]], Values]]:
    """The arrays in some values, and a function that puts others in their places.

    The function refers to no array, so it can outlive the trace.
    """
    arrays: list[Any] = []
    forms: list[Any] = []
    for value in values:
        if isinstance(value, Composite):
            arrays += [value.base.read(), *value.arrays]
            forms.append((type(value), value.part, len(value.arrays), value.leaves))
        else:
            arrays.append(value.read() if isinstance(value, LazyArray) else value)
            forms.append(isinstance(value, LazyArray))

    def unflatten(arrays: Sequence[Any]) -> Values:
        supply = iter(arrays)

        def build(form: Any) -> Value:
            if isinstance(form, bool):
                return LazyArray.of(next(supply)) if form else next(supply)
            kind, part, count, leaves = form
            base = LazyArray.of(next(supply))
            return kind(base, part, tuple(next(supply) for _ in range(count)), leaves)

        return list(map(build, forms))

    return arrays, unflatten


def leaves_of(values: Sequence[Value]) -> frozenset[str]:
    return frozenset[str]().union(*(x.leaves for x in values if isinstance(x, Composite)))
