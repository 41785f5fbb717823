"""Turning a leaf under an adapter into a composite, by rewriting the adapter's own function.

The rules here make composites of plain arrays. They hold only inside that function, so the
activations in a loss never become composite.
"""

import functools
import math
from collections.abc import Callable, Sequence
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
from treefreeze._compat import ClosedJaxpr, primitive_name, trace_of
from treefreeze._jaxpr.atoms import Atom, atom_shape, aval_of, is_among, is_inexact
from treefreeze._jaxpr.dataflow import LazyRun, dependents, perturbed_variables
from treefreeze._jaxpr.derivatives import find_stale_rule
from treefreeze._jaxpr.primitives import PLAIN_CALLS
from treefreeze._jaxpr.walk import (
    apply,
    evaluate,
    has_side_effects,
    inline_calls,
    map_sub_jaxprs,
    with_equations,
)
from treefreeze._regions.arrays import in_device_memory, is_sharded
from treefreeze._regions.region import Block, Line
from treefreeze._rules.adapter import Adapter, over_layers
from treefreeze._tree.leaves import is_traced
from treefreeze._types import Operand, Operands, Shape

_UPDATES = {"scatter-add": lax.add, "scatter-mul": lax.mul, "scatter-sub": lax.sub}


def adapted_leaf(
    adapter: Adapter, base: Any, part: Block, arrays: Operands, name: str
) -> Composite | str | None:
    """A leaf with the layers in `part` adapted. If it is to be built, why; `None` for a vector."""
    if sum(n > 1 for n in base.shape[adapter.stacked :]) < 2:
        return None
    if in_device_memory(base) is not base:
        return "it is in the host's memory"
    stack = LazyArray(lambda: base, source=(base, Block.of(base.shape)))
    layers = stack.take(part)
    if not (staged := _staged(adapter, base, part, arrays)):
        return "its adapter has a side effect, or a custom derivative that closes over a value"
    rewriter = AdapterRewriter(staged[0], name, part.packed_shape, adapter.stacked, arrays)
    [value] = rewriter.run(staged[0], [layers, *arrays, *staged[1]])
    if rewriter.fallbacks or not isinstance(value, Factored):
        return rewriter.fallbacks.get(name, "its adapter neither scales it nor adds a thin product")
    return written(stack, part, value)


def _staged(
    adapter: Adapter, base: Any, part: Block, arrays: Operands
) -> tuple[ClosedJaxpr, Operands] | None:
    """The adapter as a program of the packed layers, its arrays and some more; and those.

    They are what it computes under `stop_gradient`, which may take a whole layer to do.
    """

    def apply_to_layer(layer: Operand, *arrays: Operand) -> Operand:
        traces.append(trace_of(layer))
        return adapter.apply_to_layer(layer, arrays)

    def of_layer(aval: Any) -> Any:
        sharding = aval.sharding.update(spec=jax.P(*aval.sharding.spec[stacked:]))
        return aval.update(shape=aval.shape[stacked:], sharding=sharding)

    traces, stacked, avals = [], adapter.stacked, list(map(jax.typeof, [base, *arrays]))
    closed = jax.make_jaxpr(apply_to_layer)(*map(of_layer, avals))
    if any(map(has_side_effects, closed.eqns)) or find_stale_rule(closed, traces[0]):
        return None
    closed = with_equations(closed, [_attributed(eqn, eqn) for eqn in closed.eqns])
    closed = whole = inline_calls(closed, lambda eqn: primitive_name(eqn) == "remat2")
    jaxpr, graph = closed.jaxpr, LazyRun(closed, [None] * len(avals))
    stopped = dependents(jaxpr, jaxpr.invars[1:]) - perturbed_variables(jaxpr, jaxpr.invars[1:])
    stopped -= {e.outvars[0] for e in jaxpr.eqns if e.primitive.name == "broadcast_in_dim"}
    eqns = graph.ancestors(jaxpr.outvars, lambda var: var not in stopped)
    atoms = [*(atom for eqn in eqns for atom in eqn.invars), *jaxpr.outvars]
    held, values = list(dict.fromkeys(atom for atom in atoms if is_among(atom, stopped))), []
    info = jaxpr.debug_info.with_unknown_names()
    closed = with_equations(closed, eqns, invars=[*jaxpr.invars, *held], debug_info=info)

    def compute(layer: Operand, arrays: Operands) -> Operands:
        return LazyRun(whole, [layer, *arrays]).values(held)

    if held and any(any(aval.sharding.spec[:stacked]) for aval in avals):
        values = over_layers(compute, stacked)(blocks.take(part, base), lax.stop_gradient(arrays))
    elif held:
        lines = list(map(part.indices, range(stacked)))
        values = _layer_by_layer(compute, lines, base, lax.stop_gradient(arrays))
    if stacked:
        run = over_layers(functools.partial(evaluate, closed), stacked)
        closed = inline_calls(jax.make_jaxpr(run)([blocks.take(part, base), *arrays, *values]))
    return closed, values


def _attributed(eqn: JaxprEqn, call: JaxprEqn) -> JaxprEqn:
    """An equation, and all in it, on the line of `call`. Once inlined they would have no line."""
    if eqn.primitive.name in PLAIN_CALLS:
        eqn = map_sub_jaxprs(
            eqn, lambda x: with_equations(x, [_attributed(e, call) for e in x.eqns])
        )
    return eqn.replace(source_info=call.source_info)


def _layer_by_layer(fun: Callable[..., Any], lines: Sequence[Line], base: Any, arrays: Any) -> Any:
    """`fun(layer, its_arrays)` for the layers of `base` at these indices, one at a time."""
    if not lines:
        return fun(base, arrays)

    def step(inputs: Any) -> Any:
        layer = lax.dynamic_index_in_dim(base, inputs[0], keepdims=False)
        return _layer_by_layer(fun, lines[1:], layer, inputs[1])

    return lax.map(step, (lines[0], arrays))


class AdapterRewriter(Rewriter):
    """Runs one leaf's adapter.

    Attributes:
        unbroadcast: By the `id` of an array that was broadcast: it, and the thin one that it was.
    """

    def __init__(
        self, program: ClosedJaxpr, name: str, shape: Shape, stacked: int, arrays: Operands
    ) -> None:
        super().__init__()
        self.program, self.leaves, self.size = program, frozenset({name}), math.prod(shape)
        self.unbroadcast: dict[int, tuple[Operand, Operand]] = {}
        self._stacked = sum(n > 1 for n in shape[:stacked])
        self._trained = sum(array.size for array in arrays)
        self.mark_perturbed(arrays)

    def is_matrix(self, shape: Shape) -> bool:
        return sum(n > 1 for n in shape) - self._stacked > 1

    def constant(self, atom: Atom) -> np.ndarray | None:
        """An atom's value, if it is known while tracing."""
        try:
            with jax.ensure_compile_time_eval():
                value = LazyRun(self.program, [None] * len(self.program.in_avals))[atom]
        except KeyError:  # It depends on an input.
            return None
        return None if is_traced(value) else np.asarray(value)

    def thin(self, value: Value, atom: Atom, shape: Shape) -> Operand | None:
        """An operand as a factor of rank 1, if it is smaller than the `shape` that it meets."""
        if id(value) in self.unbroadcast:
            value = self.unbroadcast[id(value)][1]
        elif math.prod(atom_shape(atom)) >= math.prod(shape):
            return None
        array = jnp.asarray(self.array(value))
        factor = lax.expand_dims(array, range(len(shape) + 1 - array.ndim))
        # JAX lets an array that is not sharded meet any other.
        sharding = jax.typeof(factor).sharding
        factor = (
            jax.reshard(factor, sharding.update(spec=jax.P())) if is_sharded(sharding) else factor
        )
        return factor if factor.size < math.prod(shape) else None

    def matrix(self, value: Any, atom: Atom, shape: Shape) -> Any:
        """An operand of this shape as a base for a composite, if it is factored or frozen."""
        if atom_shape(atom) != shape or id(value) in self.unbroadcast:
            return None
        if isinstance(value, Factored | LazyArray):
            return value
        return None if self.is_perturbed(value) else LazyArray.of(value)

    def product(self, aval: Any, *factors: Operand) -> Adapted:
        """An array of type `aval` that is the product of two factors."""
        factors = tuple(factor.astype(common_dtype(*factors)) for factor in factors)
        return Adapted(_zeros(aval), Block.of(aval.shape), factors, self.leaves)

    def whole(self, eqn: JaxprEqn, value: Value, why: str = "needs all of it") -> Operand:
        most = max(self._trained, sum(array.size for array in arrays_in(value)))
        is_thin = isinstance(value, Composite) and math.prod(value.shape) <= min(
            most, self.size - 1
        )
        return self.array(value) if is_thin else super().whole(eqn, value, why)

    def _step(self, eqn: JaxprEqn, operands: Values) -> list[Any]:
        results = super()._step(eqn, operands)
        is_large = any(
            self.is_perturbed(x) and not levels(x) and x.size >= self.size for x in results
        )
        if is_large and any(isinstance(x, LazyArray | Composite) for x in operands):
            self.report(eqn, self.leaves, "gives a full array that trains")
        return results


def _zeros(aval: Any) -> LazyArray:
    whole = Block.of(aval.shape)
    return LazyArray(
        lambda: blocks.sharded(whole, jnp.zeros(aval.shape, aval.dtype), aval), is_zero=True
    )


def _trained_matrix(rewriter: AdapterRewriter, eqn: JaxprEqn, operands: Sequence[Value]) -> Any:
    """The type of the result, if it is a matrix that trains. Frozen work is done as written."""
    is_trained = any(map(rewriter.is_perturbed, operands)) and is_inexact(eqn.outvars[0])
    return (
        aval_of(eqn.outvars[0])
        if is_trained and rewriter.is_matrix(atom_shape(eqn.outvars[0]))
        else None
    )


@rewrites(AdapterRewriter, "broadcast_in_dim")
def _broadcast(rewriter: AdapterRewriter, eqn: JaxprEqn, x: Value) -> Rewritten:
    aval, places = aval_of(eqn.outvars[0]), eqn.params["broadcast_dimensions"]
    if isinstance(x, Composite | LazyArray) or not is_inexact(eqn.outvars[0]):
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
    is_kept = isinstance(x, Factored) and is_last and is_float
    return x.rebuilt(apply_lazily(eqn, x.root)) if is_kept else None


@rewrites(AdapterRewriter, "dot_general")
def _dot(rewriter: AdapterRewriter, eqn: JaxprEqn, *operands: Value) -> Rewritten:
    if not (aval := _trained_matrix(rewriter, eqn, operands)):
        return None
    shapes, numbers = list(map(atom_shape, eqn.invars)), eqn.params["dimension_numbers"]
    *labels, result = labels_of(numbers, *map(len, shapes))

    def aligned(array: Operand, side: int) -> Operand:
        """With the summed axes first, and then those of the result."""
        own, summed = labels[side], list(map(int, numbers[0][side]))
        array = lax.transpose(array, [*summed, *(own.index(a) for a in result if a in own)])
        new = [len(summed) + axis for axis, label in enumerate(result) if label not in own]
        return lax.expand_dims(array, new)

    if not numbers[0][0]:
        return rewriter.call(
            eqn,
            lambda *xs: lax.mul(*(aligned(xs[i].astype(aval.dtype), i) for i in (0, 1))),
            *operands,
        )
    # A product with the leaf is done now, unless it takes only a thin slice of that.
    of_leaf = any(isinstance(x := root_of(each), LazyArray) and not x.is_zero for each in operands)
    if (of_leaf and aval.size <= max(map(math.prod, shapes))) or 0 in shapes[0]:
        return None
    factors = [aligned(rewriter.whole(eqn, x), side) for side, x in enumerate(operands)]
    return rewriter.product(aval, *(lax.collapse(f, 0, len(numbers[0][0])) for f in factors))


@rewrites(AdapterRewriter, "div", "mul")
def _scale(rewriter: AdapterRewriter, eqn: JaxprEqn, *operands: Any) -> Rewritten:
    if not (aval := _trained_matrix(rewriter, eqn, operands)):
        return None
    thin = [rewriter.thin(*pair, aval.shape) for pair in zip(operands, eqn.invars, strict=True)]
    is_division = eqn.primitive.name == "div"

    def multiplier(scale: Operand) -> Operand:
        return 1 / scale.astype(common_dtype(scale, np.float32(1))) if is_division else scale

    if thin[0] is not None and thin[1] is not None:
        is_outer = np.broadcast_shapes(thin[0].shape, thin[1].shape)[1:] == aval.shape
        return rewriter.product(aval, thin[0], multiplier(thin[1])) if is_outer else None
    for side in (0,) if is_division else (0, 1):
        x, other = rewriter.matrix(operands[side], eqn.invars[side], aval.shape), operands[1 - side]
        scales = [] if thin[1 - side] is None else [thin[1 - side]]
        if isinstance(other, Adapted) and not levels(other.base) and other.base.is_zero:
            scales = scales or (other.arrays if len(other.arrays[0]) == 1 else [])
        # A thin frozen array, as in VeRA, is scaled as it is.
        is_thin = (
            not isinstance(operands[side], Composite | LazyArray) and aval.size < rewriter.size
        )
        if x is not None and scales and not is_thin:
            for scale in map(multiplier, scales):
                x = x and _scaled(rewriter, x, aval.shape, scale)
            return x
    return None


def _scaled(rewriter: AdapterRewriter, x: Any, shape: Shape, scale: Operand) -> Value | None:
    root = root_of(x)
    root = root if root.is_zero else Scaled(root, Block.of(shape), (scale,), rewriter.leaves)
    return with_scaled_factors(x, root, lax.mul, scale) if levels(x) else root


@rewrites(AdapterRewriter, "add", "sub")
def _sum(rewriter: AdapterRewriter, eqn: JaxprEqn, *operands: Value) -> Rewritten:
    aval = _trained_matrix(rewriter, eqn, operands)
    if not aval or not any(isinstance(x, Composite | LazyArray) for x in operands):
        return None

    def term(x: Value, atom: Atom) -> Any:
        if (thin := rewriter.thin(x, atom, aval.shape)) is None:
            return rewriter.matrix(x, atom, aval.shape)
        return rewriter.product(aval, thin, jnp.ones([1] * thin.ndim, thin.dtype))

    left, right = map(term, operands, eqn.invars)
    if left is None or right is None:
        return None
    cores = [next((a.base for a in levels(x) if isinstance(a, Adapted)), x) for x in (left, right)]
    if (value := _sum_of_scaled(rewriter, eqn, *cores)) is None:
        return None
    for side, x in enumerate((left, right)):
        for level in (level for level in levels(x) if isinstance(level, Adapted)):
            is_negated = side and eqn.primitive.name == "sub"
            value = (
                negated(level, value)
                if is_negated
                else level.changed(value, level.part, *level.arrays)
            )
    return value


def _sum_of_scaled(rewriter: AdapterRewriter, eqn: JaxprEqn, left: Any, right: Any) -> Value | None:
    """The sum or difference of two frozen arrays, each of which may be scaled."""
    roots, whole = [root_of(left), root_of(right)], Block.of(atom_shape(eqn.outvars[0]))
    if roots[1].is_zero:
        return left
    if roots[0].is_zero and eqn.primitive.name == "add":
        return right
    if roots[0] is roots[1] or is_same_source(*(root.source_of(whole) for root in roots)):
        scales = [[x.multiplier(x.factors) for x in levels(core)] for core in (left, right)]
        dtype = common_dtype(np.float32(1), *scales[0], *scales[1])
        one = jnp.ones([1] * len(whole.shape), dtype)
        scale = apply(eqn, [math.prod((s.astype(dtype) for s in own), start=one) for own in scales])
        if scale.size < whole.size:
            return Scaled(roots[0], whole, (scale[None],), rewriter.leaves)
    if levels(left) or levels(right):
        return None
    return LazyArray.of(apply(eqn, [root.read() for root in roots]))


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
    aval, side = (
        _trained_matrix(rewriter, eqn, operands),
        2 if "scatter" in eqn.primitive.name else 1,
    )
    if not aval or not (part := _written_part(rewriter, eqn)):
        return None
    x, update = rewriter.matrix(operands[0], eqn.invars[0], aval.shape), operands[side]
    operation = _UPDATES.get(eqn.primitive.name, lambda _, new: new)
    if x is None:
        # `.at[].divide` divides by ones, into which it has multiplied.
        return _write_thin(rewriter, eqn, part, operation, operands)
    piece = rewriter.call(
        eqn, lambda old, new: operation(old, new.reshape(old.shape)), cut(x, part), update
    )
    piece = (
        piece
        if rewriter.is_perturbed(piece) or isinstance(piece, Composite | LazyArray)
        else LazyArray.of(piece)
    )
    return written(x, part, piece) if isinstance(piece, Factored | LazyArray) else None


def _write_thin(
    rewriter: AdapterRewriter, eqn: JaxprEqn, part: Block, operation: Any, operands: Sequence[Any]
) -> Rewritten:
    old, new = (rewriter.unbroadcast.get(id(x), (x, None))[1] for x in (operands[0], operands[-1]))
    if old is None or new is None or operands[-1].shape != part.packed_shape:
        return None
    sizes = zip(part.shape, part.axes, old.shape, new.shape, strict=True)
    own = part.aligned(
        tuple(n if line is not None or max(a, b) > 1 else 1 for n, line, a, b in sizes)
    )
    old, new = jnp.broadcast_to(old, own.shape), jnp.broadcast_to(new, own.packed_shape)
    result = apply(eqn, operands)
    rewriter.unbroadcast[id(result)] = (
        result,
        blocks.put(own, old, operation(blocks.take(own, old), new)),
    )
    return result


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
