"""A leaf under an adapter, as a composite: trace the adapter's own function, and rewrite it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from treefreeze._combined import blocks
from treefreeze._combined.composites import (
    Factored,
    LazyArray,
)
from treefreeze._combined.factoring import AdapterRewriter
from treefreeze._combined.joins import written
from treefreeze._combined.rewriter import Rewriter
from treefreeze._compat import ClosedJaxpr, primitive_name, trace_of
from treefreeze._jaxpr.atoms import is_among
from treefreeze._jaxpr.dataflow import LazyRun, dependents, perturbed_variables
from treefreeze._jaxpr.derivatives import blame_stale_rule
from treefreeze._jaxpr.source import attributed
from treefreeze._jaxpr.walk import (
    evaluate,
    has_side_effects,
    inline_calls,
    with_equations,
)
from treefreeze._regions.region import Block, Line
from treefreeze._rules.adapter import Adapter, over_layers
from treefreeze._types import Operand, Operands


def adapted_leaf(
    rewriter: Rewriter, adapter: Adapter, base: Any, part: Block, arrays: Operands, name: str
) -> Any:
    """A leaf with the layers in `part` adapted, or `None` if it is to be built whole."""

    def declined(why: str) -> None:
        rewriter.fallbacks[name] = why

    # A vector's gradient is no larger than that of the activations which it meets.
    if sum(n > 1 for n in base.shape[adapter.stacked :]) < 2:
        return None
    if jax.typeof(base).memory_space != jax.memory.Space.Device:
        return declined("it is in the host's memory")
    # Most of a model's leaves are alike, and one trace serves them all.
    key = adapter.rule, part.packed_shape, *map(jax.typeof, [base, *arrays])
    if key not in rewriter.adapters:
        rewriter.adapters[key] = _staged(adapter, base, part, arrays)
    if not (staged := rewriter.adapters[key]):
        return declined("its adapter has a side effect, or a derivative rule with a closure")
    (program, held), stack = staged, LazyArray(lambda: base, source=(base, Block.of(base.shape)))
    inner = AdapterRewriter(program, name, part.packed_shape, adapter.stacked, arrays)
    [value] = inner.run(program, [stack.take(part), *arrays, *held(base, part, arrays)])
    if inner.fallbacks or not isinstance(value, Factored):
        return declined(inner.fallbacks.get(name, "its adapter neither scales it nor adds to it"))
    leaf = written(stack, part, value)
    rewriter.mark_after_custom_vjp([leaf] if inner.is_after_custom_vjp(value) else [])
    return leaf


def _staged(
    adapter: Adapter, base: Any, part: Block, arrays: Operands
) -> tuple[ClosedJaxpr, Callable[[Any, Block, Operands], Operands]] | None:
    """The adapter as a program of the packed layers, its arrays and held values; and their source.

    A held value depends on the arrays but has no gradient, as DoRA's norm. It may need a whole
    layer, so it is computed as it was written, for one layer at a time.
    """

    def apply_to_layer(layer: Operand, *arrays: Operand) -> Operand:
        traces.append(trace_of(layer))
        return adapter.apply_to_layer(layer, arrays)

    def of_layer(aval: Any) -> Any:
        sharding = aval.sharding.update(spec=jax.P(*aval.sharding.spec[stacked:]))
        return aval.update(shape=aval.shape[stacked:], sharding=sharding)

    traces, stacked, avals = [], adapter.stacked, list(map(jax.typeof, [base, *arrays]))
    closed = jax.make_jaxpr(apply_to_layer)(*map(of_layer, avals))
    if any(map(has_side_effects, closed.eqns)) or blame_stale_rule(closed, traces[0]):
        return None
    closed = with_equations(closed, [attributed(eqn, eqn) for eqn in closed.eqns])
    closed = whole = inline_calls(closed, lambda eqn: primitive_name(eqn) == "remat2")
    jaxpr, graph = closed.jaxpr, LazyRun(closed, [None] * len(avals))
    stopped = dependents(jaxpr, jaxpr.invars[1:]) - perturbed_variables(jaxpr, jaxpr.invars[1:])
    stopped -= {e.outvars[0] for e in jaxpr.eqns if e.primitive.name == "broadcast_in_dim"}
    eqns = graph.ancestors(jaxpr.outvars, lambda var: var not in stopped)
    atoms = [*(atom for eqn in eqns for atom in eqn.invars), *jaxpr.outvars]
    held = list(dict.fromkeys(atom for atom in atoms if is_among(atom, stopped)))
    info = jaxpr.debug_info.with_unknown_names()
    closed = with_equations(closed, eqns, invars=[*jaxpr.invars, *held], debug_info=info)

    def compute(layer: Operand, arrays: Operands) -> Operands:
        return LazyRun(whole, [layer, *arrays]).values(held)

    def held_values(base: Any, part: Block, arrays: Operands) -> Operands:
        if not held:
            return []
        arrays = lax.stop_gradient(arrays)
        if any(any(aval.sharding.spec[:stacked]) for aval in avals):
            return over_layers(compute, stacked)(blocks.take(part, base), arrays)
        return _layer_by_layer(compute, list(map(part.indices, range(stacked))), base, arrays)

    if stacked:
        inputs = jax.make_jaxpr(
            lambda: [blocks.take(part, base), *arrays, *held_values(base, part, arrays)]
        )()
        run = over_layers(functools.partial(evaluate, closed), stacked)
        closed = inline_calls(jax.make_jaxpr(run)(inputs.out_avals))
    return closed, held_values


def _layer_by_layer(fun: Callable[..., Any], lines: Sequence[Line], base: Any, arrays: Any) -> Any:
    """`fun(layer, its_arrays)` for the layers of `base` at these indices, one at a time."""
    if not lines:
        return fun(base, arrays)

    def step(inputs: Any) -> Any:
        layer = lax.dynamic_index_in_dim(base, inputs[0], keepdims=False)
        return _layer_by_layer(fun, lines[1:], layer, inputs[1])

    return lax.map(step, (lines[0], arrays))
