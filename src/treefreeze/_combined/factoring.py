"""Rules that find the thin products and the scales in an adapter's function.

They make composites of plain arrays. They hold only inside that function, so that a loss's
activations never become composite, and only where something trains, so that frozen work is exact.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from treefreeze._combined import blocks
from treefreeze._combined.composites import (
    Adapted,
    Composite,
    Factored,
    LazyArray,
    Scaled,
    Value,
    Values,
    arrays_in,
    common_dtype,
    levels,
    root_of,
)
from treefreeze._combined.elementwise import negated, with_scaled_factors
from treefreeze._combined.joins import cut, is_same_source, written
from treefreeze._combined.rewriter import Rewriter, Rewritten, apply_lazily, float_bits, rewrites
from treefreeze._combined.skipping_dot import labels_of
from treefreeze._compat import ClosedJaxpr
from treefreeze._jaxpr.atoms import Atom, atom_shape, aval_of, is_inexact
from treefreeze._jaxpr.dataflow import LazyRun
from treefreeze._jaxpr.walk import (
    apply,
)
from treefreeze._regions.arrays import is_sharded
from treefreeze._regions.region import Block
from treefreeze._types import Operand, Operands, Shape

_UPDATES = {"scatter-add": lax.add, "scatter-mul": lax.mul, "scatter-sub": lax.sub}


class AdapterRewriter(Rewriter):
    """Runs the `program` of an adapter, which trains `arrays`, on packed layers of this `shape`.

    Attributes:
        unbroadcast: By the `id` of an array that was broadcast: it, and the thin one that it was.
    """

    def __init__(
        self, program: ClosedJaxpr, name: str, shape: Shape, stacked: int, arrays: Operands
    ) -> None:
        super().__init__()
        self.program, self.leaves, self.size = program, frozenset({name}), math.prod(shape)
        self.unbroadcast: dict[int, tuple[Operand, Operand]] = {}
        self._stack = shape[:stacked]
        self._trained = sum(array.size for array in arrays)
        self.mark_perturbed(arrays)

    def is_vector(self, shape: Shape) -> bool:
        """Whether each layer of an array varies along one axis at most."""
        return sum(n > 1 for n in shape) <= sum(n > 1 for n in self._stack) + 1

    def trained_matrix(self, eqn: JaxprEqn, operands: Sequence[Value]) -> Any:
        """The type of an equation's result, if it trains, and is a matrix or a row of the leaf."""
        shape = atom_shape(eqn.outvars[0])
        is_trained = any(map(self.is_perturbed, operands)) and is_inexact(eqn.outvars[0])
        is_row = len(shape) > len(self._stack) + 1 and any(map(_has_leaf, operands))
        is_matrix = is_row or not self.is_vector(shape)
        return aval_of(eqn.outvars[0]) if is_trained and is_matrix else None

    def constant(self, atom: Atom) -> np.ndarray | None:
        """An atom's value, if it is known while tracing."""
        try:
            with jax.ensure_compile_time_eval():
                return np.asarray(LazyRun(self.program, [None] * len(self.program.in_avals))[atom])
        except Exception:  # It depends on an input, a traced value or a named axis.
            return None

    def thin(self, value: Value, atom: Atom, shape: Shape) -> Any:
        """An operand as a factor of rank 1, if it is a vector or smaller than its result."""
        own = atom_shape(atom)
        if id(value) in self.unbroadcast:
            own = (value := self.unbroadcast[id(value)][1]).shape
        if own == shape and (_is_deferred(value) or not self.is_vector(own)):
            return None
        array = jnp.asarray(self.array(value))
        # An array that is not sharded may meet any other.
        if is_sharded(sharding := jax.typeof(array).sharding):
            array = jax.reshard(array, sharding.update(spec=jax.P()))
        return lax.expand_dims(array, range(len(shape) + 1 - array.ndim))

    def as_base(self, value: Value) -> Any:
        """A value that is factored or frozen, as the base for a composite."""
        if _is_deferred(value):
            return value
        return None if self.is_perturbed(value) else LazyArray.of(value)

    def product(self, aval: Any, *factors: Operand) -> Adapted:
        """An array of type `aval` that is the product of two factors."""
        factors = tuple(factor.astype(common_dtype(*factors)) for factor in factors)
        return Adapted(_zeros(aval), Block.of(aval.shape), factors, self.leaves)

    def whole(self, eqn: JaxprEqn, value: Value, why: str = "needs all of it") -> Operand:
        # It is no fallback to build what is itself as thin as a factor.
        most = min(max(self._trained, sum(x.size for x in arrays_in(value))), self.size - 1)
        is_thin = isinstance(value, Composite) and math.prod(value.shape) <= most
        return self.array(value) if is_thin else super().whole(eqn, value, why)

    def _step(self, eqn: JaxprEqn, operands: Values) -> list[Any]:
        results = super()._step(eqn, operands)
        sizes = [x.size for x in results if self.is_perturbed(x) and not levels(x)]
        if max(sizes, default=0) >= self.size and any(map(_is_deferred, operands)):
            self.report(eqn, self.leaves, "gives a full array that trains")
        return results


def _is_deferred(value: Value) -> bool:
    return isinstance(value, Composite | LazyArray)


def _has_leaf(value: Value) -> bool:
    return _is_deferred(value) and not root_of(value).is_zero


def _zeros(aval: Any) -> LazyArray:
    def zeros() -> Operand:
        return blocks.sharded(Block.of(aval.shape), jnp.zeros(aval.shape, aval.dtype), aval)

    return LazyArray(zeros, is_zero=True)


@rewrites(AdapterRewriter, "broadcast_in_dim")
def _broadcast(rewriter: AdapterRewriter, eqn: JaxprEqn, x: Any) -> Rewritten:
    aval, places = aval_of(eqn.outvars[0]), eqn.params["broadcast_dimensions"]
    if _is_deferred(x) or not is_inexact(eqn.outvars[0]):
        return None
    if not places and rewriter.constant(eqn.invars[0]) == 0:
        return _zeros(aval)
    result, thin = apply(eqn, [x]), rewriter.unbroadcast.get(id(x), (x, x))[1]
    if jnp.size(thin) < result.size:
        new = [axis for axis in range(aval.ndim) if axis not in places]
        rewriter.unbroadcast[id(result)] = result, lax.expand_dims(thin, new)
    return result


@rewrites(AdapterRewriter, "convert_element_type")
def _cast(rewriter: AdapterRewriter, eqn: JaxprEqn, x: Value) -> Rewritten:
    """The cast back to the leaf's dtype is not meant to round, however narrow that is."""
    is_last = eqn.outvars[0] is rewriter.program.jaxpr.outvars[0]
    is_float = all(float_bits(aval_of(atom).dtype) for atom in (*eqn.invars, *eqn.outvars))
    if isinstance(x, Factored) and is_last and is_float:
        return x.rebuilt(apply_lazily(eqn, x.root))
    return None


@rewrites(AdapterRewriter, "dot_general")
def _dot(rewriter: AdapterRewriter, eqn: JaxprEqn, *operands: Value) -> Rewritten:
    if not (aval := rewriter.trained_matrix(eqn, operands)):
        return None
    shapes, numbers = list(map(atom_shape, eqn.invars)), eqn.params["dimension_numbers"]
    (*labels, result), count = labels_of(numbers, *map(len, shapes)), len(numbers[0][0])

    def aligned(side: int, array: Operand) -> Operand:
        """With the summed axes first, and then those of the result."""
        own, summed = labels[side], map(int, numbers[0][side])
        array = lax.transpose(array, [*summed, *(own.index(a) for a in result if a in own)])
        return lax.expand_dims(array, [count + i for i, a in enumerate(result) if a not in own])

    def elementwise(*arrays: Operand) -> Operand:
        return lax.mul(*(aligned(side, x.astype(aval.dtype)) for side, x in enumerate(arrays)))

    if not count:
        return rewriter.call(eqn, elementwise, *operands)
    # A product with the leaf is done now, unless it takes only a thin slice of that.
    is_thinner = aval.size <= max(map(math.prod, shapes))
    if (is_thinner and any(map(_has_leaf, operands))) or 0 in shapes[0]:
        return None
    factors = [aligned(side, rewriter.whole(eqn, x)) for side, x in enumerate(operands)]
    return rewriter.product(aval, *(lax.collapse(factor, 0, count) for factor in factors))


@rewrites(AdapterRewriter, "div", "mul")
def _scale(rewriter: AdapterRewriter, eqn: JaxprEqn, *operands: Any) -> Rewritten:
    if not (aval := rewriter.trained_matrix(eqn, operands)):
        return None
    thin = [rewriter.thin(*pair, aval.shape) for pair in zip(operands, eqn.invars, strict=True)]
    is_division = eqn.primitive.name == "div"

    def multiplier(scale: Operand) -> Operand:
        return 1 / scale.astype(common_dtype(scale, np.float32)) if is_division else scale

    if thin[0] is not None and thin[1] is not None:
        is_outer = np.broadcast_shapes(thin[0].shape, thin[1].shape)[1:] == aval.shape
        return rewriter.product(aval, thin[0], multiplier(thin[1])) if is_outer else None
    for side in (0,) if is_division else (0, 1):
        # A frozen array that is smaller than the leaf, as in VeRA, is scaled as it is.
        is_large = thin[side] is None and (
            _is_deferred(operands[side]) or aval.size >= rewriter.size
        )
        scales = _outer_factors(operands[1 - side]) if thin[1 - side] is None else [thin[1 - side]]
        if is_large and scales and (x := rewriter.as_base(operands[side])):
            for scale in map(multiplier, scales):
                x = x and _scaled(rewriter, x, aval.shape, scale)
            return x
    return None


def _outer_factors(x: Value) -> Sequence[Operand]:
    """The two vectors of which this is the outer product, or none."""
    is_product = isinstance(x, Adapted) and x.base is x.root and x.root.is_zero
    return arrays_in(x) if is_product and len(arrays_in(x)[0]) == 1 else []


def _scaled(rewriter: AdapterRewriter, x: Any, shape: Shape, scale: Operand) -> Value | None:
    root = root_of(x)
    root = root if root.is_zero else Scaled(root, Block.of(shape), (scale,), rewriter.leaves)
    return with_scaled_factors(x, root, lax.mul, scale) if levels(x) else root


@rewrites(AdapterRewriter, "add", "sub")
def _sum(rewriter: AdapterRewriter, eqn: JaxprEqn, *operands: Value) -> Rewritten:
    if not (aval := rewriter.trained_matrix(eqn, operands)) or not any(map(_is_deferred, operands)):
        return None

    def term(x: Value, atom: Atom) -> Any:
        if (thin := rewriter.thin(x, atom, aval.shape)) is None:
            return rewriter.as_base(x)
        return rewriter.product(aval, thin, jnp.ones([1] * thin.ndim, thin.dtype))

    if not all(terms := list(map(term, operands, eqn.invars))):
        return None
    left, right = ([x for x in levels(term) if isinstance(x, Adapted)] for term in terms)
    value = _sum_of_scaled(
        rewriter, eqn, left[0].base if left else terms[0], right[0].base if right else terms[1]
    )
    right: Any = [negated(x, x.base) for x in right] if eqn.primitive.name == "sub" else right
    for level in left + right:
        value = value and level.changed(value, level.part, *level.arrays)
    return value


def _sum_of_scaled(rewriter: AdapterRewriter, eqn: JaxprEqn, *terms: Any) -> Value | None:
    """The sum or difference of two frozen arrays, each of which may be scaled."""
    (left, right), whole = map(root_of, terms), Block.of(atom_shape(eqn.outvars[0]))
    if right.is_zero or (left.is_zero and eqn.primitive.name == "add"):
        return terms[0 if right.is_zero else 1]
    if left is right or is_same_source(left.source_of(whole), right.source_of(whole)):
        scales = [[x.multiplier(x.factors) for x in levels(term)] for term in terms]
        one = jnp.ones([1] * len(whole.shape), common_dtype(np.float32, *scales[0], *scales[1]))
        products = [math.prod((x.astype(one.dtype) for x in own), start=one) for own in scales]
        if (scale := apply(eqn, products)).size < whole.size:
            return Scaled(left, whole, (scale[None],), rewriter.leaves)
    return (
        None if any(map(levels, terms)) else LazyArray.of(apply(eqn, [left.read(), right.read()]))
    )


@rewrites(AdapterRewriter, "pad")
def _pad(rewriter: AdapterRewriter, eqn: JaxprEqn, x: Value, _: Value) -> Rewritten:
    aval, config = aval_of(eqn.outvars[0]), eqn.params["padding_config"]
    if not isinstance(x, Factored) or np.min(config) < 0 or rewriter.constant(eqn.invars[1]) != 0:
        return None
    pairs = zip(config, x.shape, strict=True)
    lines = (low + np.arange(n) * (1 + interior) for (low, _, interior), n in pairs)
    return written(_zeros(aval), Block.of(aval.shape, lines), x)


@rewrites(AdapterRewriter, "dynamic_update_slice", "scatter", *_UPDATES)
def _write(rewriter: AdapterRewriter, eqn: JaxprEqn, *operands: Any) -> Rewritten:
    name, x = eqn.primitive.name, operands[0]
    if not rewriter.trained_matrix(eqn, operands) or not (part := _written_part(rewriter, eqn)):
        return None
    update = operands[1 if name == "dynamic_update_slice" else 2]

    def updated(old: Operand, new: Operand) -> Operand:
        return (
            _UPDATES[name](old, new.reshape(old.shape))
            if name in _UPDATES
            else new.reshape(old.shape)
        )

    old, new = (rewriter.unbroadcast.get(id(y), (y, None))[1] for y in (x, update))
    if old is not None and new is not None and update.shape == part.packed_shape:
        # Both are scales, as in `.at[].divide`, which divides by ones that it has multiplied.
        varies = [a in part.cut_axes or old.shape[a] * new.shape[a] > 1 for a in range(old.ndim)]
        own = part.aligned(tuple(np.where(varies, part.shape, 1).tolist()))
        old, new = jnp.broadcast_to(old, own.shape), jnp.broadcast_to(new, own.packed_shape)
        result, thin = (
            apply(eqn, operands),
            blocks.put(own, old, updated(blocks.take(own, old), new)),
        )
        rewriter.unbroadcast[id(result)] = result, thin
        return result
    x = rewriter.as_base(x)
    piece = x and rewriter.as_base(rewriter.call(eqn, updated, cut(x, part), update))
    return piece and written(x, part, piece)


def _written_part(rewriter: AdapterRewriter, eqn: JaxprEqn) -> Block | None:
    """The block that is written to, if it is known and the update has its elements in order."""
    shape = atom_shape(eqn.outvars[0])
    if eqn.primitive.name == "dynamic_update_slice":
        starts, widths = list(map(rewriter.constant, eqn.invars[2:])), atom_shape(eqn.invars[1])
        if any(start is None for start in starts):
            return None
        lines = [start + np.arange(width) for start, width in zip(starts, widths, strict=True)]
    else:
        numbers, indices = eqn.params["dimension_numbers"], rewriter.constant(eqn.invars[1])
        is_custom = eqn.primitive.name == "scatter" and eqn.params["update_jaxpr"] is not None
        if indices is None or not indices.size or is_custom or numbers.operand_batching_dims:
            return None
        update, windows = atom_shape(eqn.invars[2]), iter(numbers.update_window_dims)
        grid, inserted = np.indices(update, sparse=True), numbers.inserted_window_dims
        # For each axis, where along it each element of the update goes.
        places: Any = [0 if axis in inserted else grid[next(windows)] for axis in range(len(shape))]
        for i, axis in enumerate(numbers.scatter_dims_to_operand_dims):
            places[axis] = places[axis] + np.expand_dims(
                indices[..., i], numbers.update_window_dims
            )
        lines = list(map(np.unique, places))
        found = [(x, line) for x, line in zip(places, lines, strict=True) if len(line) > 1]
        grid = [steps for steps in grid if steps.size > 1]
        if [steps.size for steps in grid] != [len(line) for _, line in found]:
            return None
        if not all((x == line[a]).all() for (x, line), a in zip(found, grid, strict=True)):
            return None
    is_inside = all(len(x) and x[0] >= 0 and x[-1] < n for x, n in zip(lines, shape, strict=True))
    return Block.of(shape, lines) if is_inside else None
