"""What a variable of the program holds in place of an array."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from treefreeze._combined.blocks import Part
from treefreeze._regions.composite import Adapted, Patched
from treefreeze._regions.region import Block
from treefreeze._tree.leaves import Shape


@dataclasses.dataclass(frozen=True, eq=False)
class Frozen:
    """An array that depends on no trained value, and is computed only where it is used.

    Attributes:
        read: Computes it.
        in_loop: Whether it is a step's row of a stack. Were that kept for the backward pass, the
            stack would be copied, so it is read again there.
        transposes: The array that it is a transpose of, and the permutation, if it is one.
    """

    read: Callable[[], Any]
    in_loop: bool = False
    transposes: "tuple[Frozen, Sequence[Any]] | None" = None

    @classmethod
    def of(cls, array: Any) -> "Frozen":
        return cls(lambda: array)

    def then(self, fun: Callable[[Any], Any]) -> "Frozen":
        return Frozen(lambda: fun(self.read()), self.in_loop)

    def use(self, fun: Callable[[Any], Any]) -> Any:
        """`fun` of the array, for a `fun` that does next to nothing but one product."""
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

    base: Frozen
    part: Part
    arrays: tuple[Any, ...]
    leaves: frozenset[str]

    @property
    def shape(self) -> Shape:
        return self.part.shape

    @abc.abstractmethod
    def dense(self) -> Any: ...

    def changed(self, base: Frozen, part: Part, *arrays: Any) -> Any:
        """Another value of this kind, or something plainer if that will do."""
        return type(self)(base, part, arrays, self.leaves) if part.size else base


class PatchedValue(Composite):
    """The base, with packed values in a part of it. What it holds there must not matter."""

    @property
    def values(self) -> Any:
        return self.arrays[0]

    def dense(self) -> Any:
        return self.part.put(self.base.read(), self.values)

    def changed(self, base: Frozen, part: Part, *arrays: Any) -> Any:
        return arrays[0] if part.is_whole and part.size else super().changed(base, part, *arrays)

    def take(self, part: Part) -> Any:
        """The packed form of any part."""
        shared = self.part.overlap(part)
        if not shared.size:
            return part.take(self.base.read())
        values = shared.within(self.part).take(self.values)
        if shared.size == part.size:
            return values
        return shared.within(part).put(part.take(self.base.read()), values)

    def widened(self, part: Part) -> "PatchedValue":
        """The same array, with values for a larger part."""
        return PatchedValue(self.base, part, (self.take(part),), self.leaves)


class AdaptedValue(Composite):
    """The base, plus the sum over their first axis of the product of two factors.

    After that axis, each factor has the base's axes, with length 1 where it does not vary. The
    product is zero outside of `part`.
    """

    def dense(self) -> Any:
        return add_update(self.base.read(), multiply(*self.arrays))

    def changed(self, base: Frozen, part: Part, *arrays: Any) -> Any:
        value = super().changed(base, part, *arrays)
        # A scalar is the one operand that meets arrays of another rank.
        return value if part.shape else value.dense()


def wider(*arrays: Any) -> Any:
    """The dtype that holds all of these, even if the user's code forbids promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*arrays)


def add_update(old: Any, update: Any) -> Any:
    """A sum that is rounded once, to the dtype of `old`."""
    dtype = wider(old, update)
    return (old.astype(dtype) + update.astype(dtype)).astype(old.dtype)


def multiply(down: Any, up: Any) -> Any:
    """The sum over the first axis of `down * up`, as a matrix product."""
    axes = range(1, down.ndim)
    lone = [[axis for axis in axes if factor.shape[axis] == 1] for factor in (down, up)]
    kept = [[0, *(axis for axis in axes if axis not in ones)] for ones in lone]
    varying = sorted({*kept[0], *kept[1]} - {0})
    down_, up_ = lax.squeeze(down, lone[0]), lax.squeeze(up, lone[1])
    product = jnp.einsum(down_, kept[0], up_, kept[1], varying)
    return product.reshape(np.broadcast_shapes(down.shape[1:], up.shape[1:]))


def as_value(leaf: Patched | Adapted, name: str) -> Composite:
    base = jnp.asarray(leaf.base)
    frozen, leaves = Frozen.of(base), frozenset({name})
    if isinstance(leaf, Patched):
        return PatchedValue(frozen, Part(base.shape, leaf.block.axes), (leaf.values,), leaves)
    stacked = leaf.down.ndim - 2
    part = Part(base.shape, leaf.layers.axes if isinstance(leaf.layers, Block) else None)

    def in_place(factor: Any, rank_axis: int, is_input: bool) -> Any:
        factor = jnp.moveaxis(factor, rank_axis, 0)
        lengths = [
            length if axis < stacked or (axis in leaf.in_axes) == is_input else 1
            for axis, length in enumerate(base.shape)
        ]
        layers = Part((len(factor), *lengths), (None, *part.lines))
        factor = factor.reshape(layers.packed_shape)
        return layers.put(jnp.zeros(layers.shape, factor.dtype), factor)

    factors = in_place(leaf.down, -1, is_input=True), in_place(leaf.up, -2, is_input=False)
    return AdaptedValue(frozen, part, factors, leaves)


def flatten_values(values: Sequence[Any]) -> tuple[list[Any], Callable[[Sequence[Any]], list[Any]]]:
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
            arrays.append(value.read() if isinstance(value, Frozen) else value)
            forms.append(isinstance(value, Frozen))

    def unflatten(arrays: Sequence[Any]) -> list[Any]:
        supply = iter(arrays)

        def build(form: Any) -> Any:
            if isinstance(form, bool):
                return Frozen.of(next(supply)) if form else next(supply)
            kind, part, count, leaves = form
            base = Frozen.of(next(supply))
            return kind(base, part, tuple(next(supply) for _ in range(count)), leaves)

        return list(map(build, forms))

    return arrays, unflatten


def leaves_of(values: Sequence[Any]) -> frozenset[str]:
    return frozenset[str]().union(*(x.leaves for x in values if isinstance(x, Composite)))
