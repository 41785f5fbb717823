"""Tracing a function on whole leaves, and running its program on what stands for them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from treefreeze._calls.tracing import trace_call
from treefreeze._combined.adapters import adapted_leaf
from treefreeze._combined.composites import Composite, LazyArray, Patched, root_of
from treefreeze._combined.quantized import QuantizedArray
from treefreeze._combined.rewriter import Rewriter
from treefreeze._compat import trace_of
from treefreeze._errors import quoted
from treefreeze._jaxpr.derivatives import blame_stale_rule
from treefreeze._regions.region import Block
from treefreeze._split.layout import Layout, TrainedLeaf
from treefreeze._split.values import trained_leaves, whole_leaf, with_derived
from treefreeze._types import Operand, Operands

_LOGGER = logging.getLogger("treefreeze")


def with_composites(
    arrays: Operands, layout: Layout, fun: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Any, dict[str, str]]:
    """`fun(model, *args, **kwargs)` for these arrays of `params`, and why leaves were built."""
    # Each composite leaf, with a function that builds it as `combine` does.
    builders: dict[Composite, Callable[[], Operand]] = {}

    def build(leaf: TrainedLeaf, base: Any, values: Any) -> Any:
        name, is_derived = layout.names[leaf.position], leaf.position in derived
        if is_derived or not (composite := _composite(rewriter, leaf, base, values, name)):
            return whole_leaf(leaf, base, values)
        builders[composite] = lambda: jnp.asarray(whole_leaf(leaf, base, values))
        return composite

    def with_model(wholes: Operands, fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        stand_ins = dict(zip(map(id, builders), wholes, strict=True))
        model = layout.unflatten(with_derived(layout, [stand_ins.get(id(x), x) for x in leaves]))
        return fun(model, *args, **kwargs)

    derived = {derivation.position for derivation in layout.derivations}
    rewriter = Rewriter()
    leaves = trained_leaves(layout, arrays, build)
    trained = [leaves[leaf.position] for leaf in layout.trained]
    result = _rewritten(rewriter, builders, trained, with_model, (fun, *args), kwargs)
    return result, rewriter.fallbacks


def with_quantized(layout: Layout, fun: Callable[..., Any], *args: Any) -> Any:
    """`fun(layout, *args)`, in which each quantised leaf seems to be a plain array."""

    def with_layout(wholes: Operands, *args: Any) -> Any:
        return fun(layout.replacing(dict(zip(layout.codes, wholes, strict=True))), *args)

    values = (QuantizedArray.of_codes(layout.names[p], x) for p, x in layout.codes.items())
    rewriter = Rewriter()
    result = _rewritten(rewriter, {x: x.read for x in values}, None, with_layout, args, {})
    for name, reason in rewriter.fallbacks.items():
        _LOGGER.info("The quantised leaf %s is expanded whole: %s.", quoted(name), reason)
    return result


def _rewritten(
    rewriter: Rewriter,
    builders: Mapping[Any, Callable[[], Operand]],
    perturbed: Sequence[Any] | None,
    fun: Callable[..., Any],
    args: Any,
    kwargs: Any,
) -> Any:
    """`fun(wholes, *args, **kwargs)`, with the keys of `builders` in place of what those build.

    `perturbed` are the values that a gradient reaches, or `None` if it may reach any.
    """

    def traced(wholes: Operands, /, *args: Any, **kwargs: Any) -> Any:
        traces.append(trace_of(wholes[0]))
        return fun(wholes, *args, **kwargs)

    if not builders:
        return fun([], *args, **kwargs)
    traces: list[object] = []
    wholes = [build if isinstance(x, Patched) else root_of(x).read for x, build in builders.items()]
    avals = jax.make_jaxpr(lambda: [whole() for whole in wholes])().out_avals
    call = trace_call("combined", traced, args, kwargs, has_aux=False, avals=[avals])
    if why := blame_stale_rule(call.program, traces[0]):
        rewriter.fallbacks.update({name: why for x in builders for name in x.leaves})
        return fun([build() for build in builders.values()], *args, **kwargs)
    rewriter.mark_perturbed(call.inputs if perturbed is None else perturbed)
    results = rewriter.run(call.program, [*call.inputs, *builders])
    # If nothing reads a result, then nothing is built for it once the program is compiled.
    return call.finish(
        [
            builders[x]() if isinstance(x, Composite) and x in builders else rewriter.array(x)
            for x in results
        ]
    )


def _composite(
    rewriter: Rewriter, leaf: TrainedLeaf, base: Any, values: Any, name: str
) -> Composite | None:
    """A trained leaf as a composite, given the arguments of `whole_leaf`, if it can be one."""
    pick, form = leaf.pick, cast("Any", leaf.form)
    is_known = isinstance(pick, Block) and all(type(x) is np.ndarray for x in jax.tree.leaves(pick))
    if not (form.keeps_base or is_known) or not (base := jnp.asarray(base)).size:
        return None
    part = Block.of(base.shape, pick.axes if isinstance(pick, Block) else None)
    if form.keeps_base:
        return adapted_leaf(rewriter, form, base, part, values, name)
    return Patched(LazyArray.of(base), part, (values,), frozenset({name}))
